// Ops that update every slot and then say whether the batch still has work.
#pragma once

#include "primitives/tuning.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {

// Calls `body(team, 0)` with one team for the whole batch.
template <typename Body>
void WithWholeBatch(const Device& device, int64_t slots, const Body& body) {
  if (slots <= kSmallBatchThreads) return ForEachInTeams<kSmallBatchThreads>(device, 1, 0, body);
  ForEachInTeams<kLargeBatchThreads>(device, 1, 0, body);
}

namespace detail {

template <typename Op>
struct SetFlag {
  Op op;
  bool* flag;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
    const bool has_work = op.UpdateBatch(team);
    if (team.rank() == 0) *flag = has_work;
  }
};

template <typename Op>
struct CountIdle {
  Op op;
  int64_t slots;

  template <typename Team>
  FD_HD bool UpdateBatch(const Team& team) const {
    const int64_t allowed = op.IdleLimit();
    int64_t idle = 0;
    for (int64_t slot = team.rank(); slot < slots; slot += Team::kSize) idle += op.UpdateSlot(slot);
    return team.Reduce(idle) < allowed;
  }
};

}  // namespace detail

// Sets `not_need_stop` to `bool op.UpdateBatch(team)`. A flag on the CPU costs one copy and a wait.
template <typename Op>
void UpdateBatchAndFlag(const Device& device, int64_t slots, Cell<bool> not_need_stop, const Op& op,
                        const char* flag_name = "not_need_stop") {
  const bool must_copy = device.is_gpu() && !not_need_stop.on_gpu;
  if (must_copy) device.CheckCanWait(flag_name);
  bool* flag = must_copy ? device.Scratch<bool>(1).data : not_need_stop.data;
  WithWholeBatch(device, slots, detail::SetFlag<Op>{op, flag});
  if (must_copy) device.CopyToHost(flag_name, not_need_stop.data, flag, sizeof(bool));
}

// Calls `bool op.UpdateSlot(slot)`, which says whether the slot is idle, for each slot. `not_need_stop`
// becomes whether fewer than `op.IdleLimit()` are.
template <typename Op>
void UpdateSlotsAndFlag(const Device& device, int64_t slots, Cell<bool> not_need_stop, const Op& op,
                        const char* flag_name = "not_need_stop") {
  UpdateBatchAndFlag(device, slots, not_need_stop, detail::CountIdle<Op>{op, slots}, flag_name);
}

constexpr char kFlagMeaning[] =
    "Becomes whether the batch has work. On the CPU it costs a wait for the stream.";

}  // namespace fd
