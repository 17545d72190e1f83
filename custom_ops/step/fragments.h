// Carries a message that exceeds the kernel's limits in several short ones. docs/queues.md has the format.
#pragma once

#include "step/message_queue.h"

namespace fd {

// The fewest words in which a fragment can carry something.
constexpr size_t kShortestFragment = 10;
// Each of FastDeploy's receivers has room for this many words. A longer fragment would block its queue.
constexpr size_t kLongestFragment = 514;

// The fragments have at most `longest` words each, and leave out the message's zeros.
std::vector<Words> SplitIntoFragments(const Words& message, size_t longest);

bool IsFragment(const Words& words);

// Keeps the fragment, and gives its message once this process has received all of it. Gives none until then.
Words AddFragment(const Words& fragment);

}  // namespace fd
