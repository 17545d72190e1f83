// Where FastDeploy's scheduler may cut a prompt with images.
#include "runtime/declaration.h"

namespace fd {
namespace {

struct ImageBoundaries {
  Span<const int64_t> tokens, sizes;
  int64_t patch_token;
  bool counts_tokens;
  Rows<int64_t> boundaries;

  // An image that is not listed takes the rest of the prompt.
  int64_t images() const { return counts_tokens ? sizes.size : sizes.size / 3; }
  int64_t TokensOf(int64_t image) const {
    constexpr int kPatchesInToken = 4;
    if (counts_tokens) return sizes[image];
    return Clamp(sizes[3 * image + 1], 0, INT32_MAX) * Clamp(sizes[3 * image + 2], 0, INT32_MAX) /
           kPatchesInToken;
  }

  template <typename Visit>
  void ForEachBoundary(const Visit& visit) const {
    visit(0, 0);
    for (int64_t at = 0, image = 0; at < tokens.size; visit(at, image)) {
      if (tokens[at] != patch_token) {
        while (at < tokens.size && tokens[at] != patch_token) ++at;
      } else {
        at += image < images() ? Clamp(TokensOf(image++), 0, tokens.size - at) : tokens.size - at;
      }
    }
  }

  int64_t Count(const Device&) const {
    int64_t count = 0;
    ForEachBoundary([&](int64_t, int64_t) { ++count; });
    return count;
  }

  void Run(const Device&) const {
    int64_t column = 0;
    ForEachBoundary([&](int64_t token, int64_t image) {
      boundaries[0].Set(column, token);
      boundaries[1].Set(column++, image);
    });
  }
};

PD_BUILD_STATIC_OP(get_img_boundaries, ImageBoundaries)
    .Doc(R"(List where a prompt's runs of text and its images end.

An image that reaches past the prompt, or that is not listed, ends with the prompt.)")
    .HostOnly()
    .Arg("task_input_ids", &ImageBoundaries::tokens, "[X?, T]")
    .Arg("grid_thw", &ImageBoundaries::sizes, "[Y?, I]",
         "Each image's frames, height and width. It has height * width / 4 tokens.")
    .Arg("image_patch_id", &ImageBoundaries::patch_token, "", "The token that stands for an image's.")
    .Size("N", &ImageBoundaries::Count)
    .Result("img_boundaries", &ImageBoundaries::boundaries, "[2, N]",
            "The boundaries, from 0 on, and below each the number of images before it.");

FD_BUILD_FORM(get_img_boundaries, token_counts)
    .Doc("It takes each image's number of tokens.")
    .Arg("mm_num_token", &ImageBoundaries::sizes, "[Y?, I]")
    .InPlaceOf("grid_thw")
    .Sets(&ImageBoundaries::counts_tokens);

}  // namespace
}  // namespace fd
