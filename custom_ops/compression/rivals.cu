// The step between two rounds of BlockPress, for a scorer that runs in Python.
#include "compression/rivals.h"

#include "primitives/order.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

struct AdvanceRivals {
  Rows<const int32_t> rivals;
  Rows<const bool> survives;
  Rows<bool> keep;
  int64_t next_token, width;
  Rows<int32_t> next_rivals;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t head) const {
    const int survivors = PartitionRivals(
        team, rivals.width, [&](int i) { return Rival{rivals[head][i], survives[head][i]}; },
        [&](Rival rival, int place) {
          if (rival.survives) {
            next_rivals[head].Set(place, rival.token);
          } else {
            keep[head].Set(rival.token, false);
          }
        });
    for (int64_t i = survivors + team.rank(); i < width; i += Team::kSize)
      next_rivals[head][i] = SaturateToInt32(next_token + i - survivors);
  }

  void Run(const Device& device) const {
    CheckRowWidth("rivals", rivals.width);
    ForEachRow(device, rivals.count, sizeof(int32_t) * Max(rivals.width, width), *this);
  }
};

PD_BUILD_STATIC_OP(advance_rivals, AdvanceRivals)
    .Internal()
    .Doc("Unmark the tokens that lost a round of BlockPress, and list the next round's rivals.")
    .Arg("rivals", &AdvanceRivals::rivals, "[H, R]", "The tokens that competed in each head.")
    .Arg("survives", &AdvanceRivals::survives, "[H, R]")
    .Arg("keep", &AdvanceRivals::keep, "[H, N]", "A loser's mark becomes False.")
    .Arg("next_token", &AdvanceRivals::next_token, "", "The first token that has yet to compete.")
    .Range(0, INT32_MAX)
    .Arg("width", &AdvanceRivals::width, "L")
    .Range(0, kMaxRowWidth)
    .Result("next_rivals", &AdvanceRivals::next_rivals, "[H, L]",
            "The survivors in order, and then the tokens from `next_token` on.");

}  // namespace
}  // namespace fd
