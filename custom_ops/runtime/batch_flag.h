// Ops that update every slot and then say whether the batch still has work.
#pragma once

#include "runtime/for_each.h"

namespace fd {

// Calls `body(team, 0)` with one team for the whole batch.
template <typename Body>
void WithWholeBatch(const Device& device, int64_t slots, const Body& body) {
  if (slots <= 256) return ForEachInTeams<256>(device, 1, 0, body);
  ForEachInTeams<1024>(device, 1, 0, body);
}

namespace detail {

template <typename Op>
struct CountIdle {
  Op op;
  int64_t slots;
  bool* flag;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
    const int64_t allowed = op.IdleLimit();
    int64_t idle = 0;
    for (int64_t slot = team.rank(); slot < slots; slot += Team::kSize) idle += op.UpdateSlot(slot);
    idle = team.Reduce(idle);
    if (team.rank() == 0) *flag = idle < allowed;
  }
};

}  // namespace detail

// Calls `bool op.UpdateSlot(slot)`, which says whether the slot is idle, for each slot. `not_need_stop`
// becomes whether fewer than `op.IdleLimit()` are. A flag on the CPU costs one copy and a wait.
template <typename Op>
void UpdateSlotsAndFlag(const Device& device, int64_t slots, Cell<bool> not_need_stop, const Op& op) {
  const bool must_copy = device.is_gpu() && !not_need_stop.on_gpu;
  if (must_copy) device.CheckCanWait("not_need_stop");
  bool* flag = must_copy ? device.Scratch<bool>(1).data : not_need_stop.data;
  WithWholeBatch(device, slots, detail::CountIdle<Op>{op, slots, flag});
  if (must_copy) device.CopyToHost("not_need_stop", not_need_stop.data, flag, sizeof(bool));
}

}  // namespace fd
