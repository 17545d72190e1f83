#include "step/fragments.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>

namespace fd {
namespace {

// A fragment starts with kNoMessage and two zeros, which FastDeploy's receivers pass over. After the header
// come runs, each with its offset in the message, its length and its words.
enum Header : size_t { kIdLow = 3, kIdHigh, kFragmentCount, kMessageSize, kFirstRun };
constexpr size_t kRunHeader = 2;
static_assert(kShortestFragment == kFirstRun + kRunHeader + 1);

constexpr size_t kLongestMessage = 1 << 18;

[[noreturn]] void RefuseFragment(const Words& fragment) {
  throw std::runtime_error("expected a message or a fragment of one, got " + std::to_string(fragment.size()) +
                           " words that are neither");
}

Words Joined(const std::vector<Words>& fragments) {
  const size_t size = fragments.front()[kMessageSize];
  if (size == 0 || size > kLongestMessage) RefuseFragment(fragments.front());
  Words message(size);
  for (const Words& fragment : fragments) {
    for (size_t at = kFirstRun; at < fragment.size();) {
      if (fragment.size() - at < kRunHeader) RefuseFragment(fragment);
      const size_t offset = fragment[at], length = fragment[at + 1];
      at += kRunHeader;
      if (length > fragment.size() - at || offset > size || length > size - offset) RefuseFragment(fragment);
      std::copy_n(fragment.begin() + at, length, message.begin() + offset);
      at += length;
    }
  }
  return message;
}

}  // namespace

std::vector<Words> SplitIntoFragments(const Words& message, size_t longest) {
  // The id keeps the fragments of several senders apart, and those of a sender that died midway.
  std::random_device random;
  Words header(kFirstRun);
  header[0] = kNoMessage;
  header[kIdLow] = random();
  header[kIdHigh] = random();
  header[kMessageSize] = message.size();

  std::vector<Words> fragments{header};
  const auto is_used = [](int32_t word) { return word != 0; };
  for (auto run = message.begin(); (run = std::find_if(run, message.end(), is_used)) != message.end();) {
    if (fragments.back().size() + kRunHeader >= longest) fragments.push_back(header);
    Words& fragment = fragments.back();
    const size_t room = std::min<size_t>(longest - fragment.size() - kRunHeader, message.end() - run);
    const auto end = std::find(run, run + room, 0);
    fragment.push_back(run - message.begin());
    fragment.push_back(end - run);
    fragment.insert(fragment.end(), run, end);
    run = end;
  }
  for (Words& fragment : fragments) fragment[kFragmentCount] = fragments.size();
  return fragments;
}

bool IsFragment(const Words& words) { return words.size() >= kFirstRun && words[0] == kNoMessage; }

Words AddFragment(const Words& fragment) {
  // A receive can return before its message is whole, so the fragments outlast the call.
  static std::map<std::pair<int32_t, int32_t>, std::vector<Words>> incomplete;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const std::pair id{fragment[kIdLow], fragment[kIdHigh]};
  incomplete[id].push_back(fragment);
  if (static_cast<int64_t>(incomplete[id].size()) < fragment[kFragmentCount]) return {};
  return Joined(incomplete.extract(id).mapped());
}

}  // namespace fd
