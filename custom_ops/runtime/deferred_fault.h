// Faults that a kernel finds in a tensor's contents. It writes one word to the host's memory, and a later
// call raises the error. So the host never waits, and the replay of a CUDA graph reports faults too.
#pragma once

#include <cstdint>
#include <string>

namespace fd {

// Turns a word into a message.
using DescribeFault = std::string (*)(uint64_t word);

// Where kernels on any GPU may store a word other than 0. A process has one, and so one way to describe it.
volatile uint64_t* DeferredFaultWord(DescribeFault describe);

// Throws std::runtime_error if a word has arrived, and forgets it.
void RaiseDeferredFault();

// Calls may nest. The last pause ends with a wait for the current GPU, and forgets what was found.
void PauseFaults();
void ResumeFaults();
bool AreFaultsPaused();

}  // namespace fd
