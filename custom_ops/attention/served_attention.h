// The arguments of FastDeploy's ops on its KV cache, their checks, and the jobs that they make.
#pragma once

#include "attention/paged_attention.h"
#include "kv_cache/append.h"
#include "runtime/deferred_fault.h"
#include "runtime/environment.h"

namespace fd {

using AnyCache = DTypeVariable<1, float, Half, BFloat16, uint8_t>;

[[noreturn]] inline void Refuse(const char* argument, const std::string& expected, int64_t got) {
  throw ArgumentError(argument, expected, std::to_string(got));
}

inline const char* NameOfCache(DType dtype) {
  if (dtype == DType::kUInt8) return "uint8";
  return dtype == DType::kFloat32 ? "float32" : dtype == DType::kFloat16 ? "float16" : "bfloat16";
}

// The arguments of the keys, or of the values.
struct SideArguments {
  const Array<AnyCache>& pool;
  const Span<AnyFloat>& quant_scales;
  const Span<const AnyFloat>&dequant_scales, &zero_points;
  const char *quant_name, *dequant_name, *zero_point_name;
};

struct ServedAttention : ServedBatch, HeadNorms {
  Rows<const AnyFloat> qkv;
  Array<AnyCache> key_cache, value_cache;
  Span<const int32_t> token_slots, mask_offset;
  Array<const float> rotary_embs;
  TypedCube<const bool> attn_mask;
  Span<AnyFloat> key_quant_scales, value_quant_scales;
  Span<const AnyFloat> key_dequant_scales, value_dequant_scales, key_zero_points, value_zero_points;
  Span<const AnyFloat> qkv_bias, sinks;
  Span<const float> qkv_out_scales, query_norm, key_norm;
  float epsilon, output_scale;
  std::string_view format_name, unread_text;
  bool is_neox, has_slot_tables, is_causal, has_drafts;
  int64_t draft_rows, window, sink_tokens;
  int64_t unread_integer;
  float unread_float;
  Rows<AnyFloat> out;
  bool has_sink_tokens, is_given_output, starts_early;

  CacheFormat format() const { return CacheFormatNamed(format_name); }
  int64_t heads() const { return key_cache.sizes[1]; }
  int64_t block_size() const { return key_cache.sizes[2]; }
  int64_t head_size() const { return key_cache.sizes[3] * (format() == CacheFormat::kInt4 ? 2 : 1); }
  std::string ForFormat() const { return ", for the cache type '" + std::string(format_name) + "'"; }

  int64_t QueryWidth(const Device&) const {
    CheckCache();
    const int64_t kv_width = heads() * head_size(), width = qkv.width - 2 * kv_width;
    if (qkv.width > kMaxHeadTokens) Refuse("qkv", "at most 2^29 columns", qkv.width);
    if (width > 0 && width % kv_width == 0) return width;
    Refuse("qkv", "3 or more times H * D = " + std::to_string(kv_width) + " columns", qkv.width);
  }

  void CheckCache() const {
    const bool is_plain = format() == CacheFormat::kPlain;
    if (key_cache.dtype != (is_plain ? qkv.dtype : DType::kUInt8)) {
      throw ArgumentError("key_cache", (is_plain ? "the dtype of 'qkv'" : "dtype uint8") + ForFormat(),
                          NameOfCache(key_cache.dtype));
    }
    if (heads() == 0) throw ArgumentError("key_cache", "at least one KV head", "none");
    CheckBlockSize("key_cache", block_size());
    if (head_size() == 0 || head_size() % 2 != 0) Refuse("key_cache", "an even head size", head_size());
    if (!is_plain && block_size() != kTileTokens)
      Refuse("key_cache", "blocks of 64" + ForFormat(), block_size());
    if (!is_plain && head_size() != kTileChannels)
      Refuse("key_cache", "a head size of 128" + ForFormat(), head_size());
    CheckAllHeads("seq_lens_this_time", step_lens.size, heads());
    CheckTableWidth("block_tables", block_tables.width, block_size());
  }

  void CheckOptions() const {
    const char* const for_int32 = "None, since it applies only to int32 input";
    if (qkv_out_scales.given) throw ArgumentError("qkv_out_scales", for_int32, "a tensor");
    if (qkv_bias.given) throw ArgumentError("qkv_bias", for_int32, "a tensor");
    RefuseSignal();
    const int64_t all_heads = qkv.width / head_size(), query_heads = all_heads - 2 * heads();
    if (qkv.count > INT32_MAX / all_heads)
      Refuse("qkv", "fewer than 2^31 heads in all rows", qkv.count * all_heads);
    if (const int64_t width = query_heads * head_size(); out.width != width)
      Refuse("fmha_out", std::to_string(width) + " columns, those of the queries", out.width);
    if (sinks.given && sinks.size != query_heads)
      Refuse("sinks", std::to_string(query_heads) + " entries, one for each query head", sinks.size);
    if (mask_offset.given && mask_offset.size < 2 * qkv.count)
      Refuse("mask_offset", "at least 2 * T = " + std::to_string(2 * qkv.count) + " entries",
             mask_offset.size);
    if (has_norm() && query_norm.size != head_size())
      Refuse("q_norm_weight", "D = " + std::to_string(head_size()) + " entries", query_norm.size);
    if (query_gains.given != key_gains.given) {
      throw ArgumentError(query_gains.given ? "k_gains" : "q_gains",
                          "a tensor, since the other gains are given", "None");
    }
    if (query_gains.given && query_gains.size != head_size())
      Refuse("q_gains", "D = " + std::to_string(head_size()) + " entries", query_gains.size);
  }

  bool has_norm() const { return query_norm.given && key_norm.given; }

  RotaryTables Rotary() const {
    if (!rotary_embs.given) return {};
    const int64_t tables = rotary_embs.sizes[0], length = rotary_embs.sizes[3], width = rotary_embs.sizes[5];
    const int64_t half = head_size() / 2, needed = has_slot_tables ? step_lens.size : 1;
    if (tables < needed) Refuse("rotary_embs", "at least " + std::to_string(needed) + " tables", tables);
    if (length == 0) throw ArgumentError("rotary_embs", "at least one position", "none");
    if (format() != CacheFormat::kPlain && width % kQuantizedPiece != 0)
      Refuse("rotary_embs", "an even number of columns" + ForFormat(), width);
    if (width > half && !(is_neox && width == head_size())) {
      Refuse("rotary_embs", "at most D / 2 = " + std::to_string(half) + " columns, or D in the neox style",
             width);
    }
    return {rotary_embs.data, has_slot_tables ? 2 * length * width : 0, length, width, Min(width, half),
            !is_neox};
  }

  template <typename T>
  void RequireGiven(const char* name, const Span<T>& scales) const {
    if (!scales.given) throw ArgumentError(name, "a tensor" + ForFormat(), "None");
  }

  template <typename T>
  HeadScales ScalesOfHeads(const char* name, const Span<T>& scales) const {
    RequireGiven(name, scales);
    return HeadScales::From(name, scales, heads());
  }

  AppendedPool PoolOf(const SideArguments& side) const {
    AppendedPool pool{side.pool.data};
    if (format() == CacheFormat::kPlain) return pool;
    if (format() == CacheFormat::kBlockwiseFp8) {
      RequireGiven(side.quant_name, side.quant_scales);
      CheckTokenScales(side.quant_name, side.quant_scales.size, key_cache.sizes[0] * heads());
      pool.dequantization.token_scales = side.quant_scales.data;
      return pool;
    }
    pool.quant_scales = ScalesOfHeads(side.quant_name, side.quant_scales);
    pool.dequantization.scales = ScalesOfHeads(side.dequant_name, side.dequant_scales);
    if (format() == CacheFormat::kInt4)
      pool.dequantization.zero_points = ScalesOfHeads(side.zero_point_name, side.zero_points);
    return pool;
  }

  // Of the options that are given, the first of these decides: ranges, no causality, a window, a tree.
  Visibility Visible() const {
    const int own_window = Clamp(window, 0, INT32_MAX);
    if (mask_offset.given)
      return {mask_offset.data, has_sink_tokens ? own_window : 0,
              static_cast<int>(Clamp(sink_tokens, 0, INT32_MAX))};
    if (!is_causal) return {nullptr, 0, 0, false};
    return {nullptr, own_window, 0, true, own_window > 0 ? TypedCube<const bool>{} : attn_mask};
  }

  TableCheck Checking() const {
    const Visibility visible = Visible();
    // A draft model runs ahead of the drafts that are being verified.
    return {rotary_embs.given ? rotary_embs.sizes[3] : INT64_MAX,
            has_drafts ? 2 * Clamp(draft_rows, 0, INT32_MAX) : 0, visible.ranges ? 0 : visible.window};
  }

  AppendJob Appending() const {
    ServedBatch batch = *this;
    batch.SetSizes(qkv.count, key_cache);
    return {batch,
            token_slots.data,
            qkv,
            out,
            !is_given_output,
            static_cast<int>(head_size()),
            Rotary(),
            has_norm() ? query_norm.data : nullptr,
            has_norm() ? key_norm.data : nullptr,
            epsilon,
            format(),
            {PoolOf({key_cache, key_quant_scales, key_dequant_scales, key_zero_points, "cache_k_quant_scales",
                     "cache_k_dequant_scales", "cache_k_zp"}),
             PoolOf({value_cache, value_quant_scales, value_dequant_scales, value_zero_points,
                     "cache_v_quant_scales", "cache_v_dequant_scales", "cache_v_zp"})},
            Checking(),
            *this,
            starts_early};
  }

  // The rotated queries wait in the result, so no scratch memory grows with the batch.
  AttentionJob Attending(const AppendJob& append) const {
    const auto pool = [&](const AppendedPool& side) {
      const Cube<const AnyFloat> blocks{static_cast<const AnyFloat*>(side.data), key_cache.sizes[0] * heads(),
                                        block_size(), head_size()};
      return TypedCube<const AnyFloat>{blocks, qkv.dtype, true};
    };
    AttentionJob job{};
    job.q = out.As<const AnyFloat>();
    job.out = out;
    job.keys = pool(append.pools[0]);
    job.values = pool(append.pools[1]);
    job.tables = {nullptr, step_lens.size, heads(), block_tables.width};
    job.served = append.batch;
    job.format = append.format;
    job.key_side = append.pools[0].dequantization;
    job.value_side = append.pools[1].dequantization;
    job.visibility = Visible();
    job.sinks = sinks.data;
    job.starts_early = starts_early;
    const int64_t decode_tokens = step_lens.size * (has_drafts ? Clamp(draft_rows, 1, kMostDecodeRows) : 1);
    const int64_t group = out.width / (heads() * head_size());
    job.expects_prefill = qkv.count > decode_tokens && qkv.count * group > kMostDecodeRows;
    job.is_batch_invariant = StartsWithOne("FD_DETERMINISTIC_MODE");
    return job;
  }
};

template <typename Op>
void DeclareBatch(Declare<Op>& op) {
  op.Arg("qkv", &Op::qkv, "[T, C]",
         "All query heads, then the H key heads, then the values. It is left unchanged.")
      .Arg("key_cache", &Op::key_cache, "[N, H, S, E]",
           "N blocks of S tokens. E is the head size D, or D / 2 for 4-bit codes.")
      .Arg("value_cache", &Op::value_cache, "[N, H, S, E]")
      .Arg("seq_lens_encoder", &Op::encoder_lens, "[>=B]", "Positive for a slot that prefills.")
      .Arg("seq_lens_decoder", &Op::decoder_lens, "[>=B]", "Each slot's cached tokens before this step.")
      .Arg("seq_lens_this_time", &Op::step_lens, "[B]", "Each slot's new tokens.")
      .Arg("batch_id_per_token", &Op::token_slots, "[>=T]", "Each row's slot, or -1 for padding.")
      .Arg("cu_seqlens_q", &Op::first_tokens, "[>=B]", "Each slot's first row.")
      .Arg("block_tables", &Op::block_tables, "[>=B, W]");
  for (const char* name : {"encoder_batch_ids", "encoder_tile_ids_per_batch", "encoder_num_blocks",
                           "kv_batch_ids", "kv_tile_ids_per_batch", "kv_num_blocks", "decoder_batch_ids",
                           "decoder_tile_ids_per_batch", "decoder_num_blocks", "set_max_lengths"}) {
    op.Ignores(name);
  }
}

template <typename Op>
void DeclareOptionalTensors(Declare<Op>& op) {
  const auto add = [&](const char* name, auto field, const char* shape, const char* meaning = "") {
    op.Arg(name, field, shape, meaning).OrNone();
  };
  const auto ignore = [&](const char* name) { op.Ignores(name).OrNone(); };
  add("rotary_embs", &Op::rotary_embs, "[M?, 2, 1, L, 1, R]",
      "Cosines, then sines, for L positions. With R below D / 2, channels from 2 * R on are not rotated.");
  add("attn_mask", &Op::attn_mask, "[>=B, I, J]",
      "For decoding slots: a true `[b, i, j]` hides new key j from token i, unless j is 0.");
  add("qkv_bias", &Op::qkv_bias, "[A]", "Must be None.");
  add("qkv_out_scales", &Op::qkv_out_scales, "[A]", "Must be None.");
  add("cache_k_quant_scales", &Op::key_quant_scales, "[P?, Q?, X]",
      "One for each KV head, or for each of its channels. For `block_wise_fp8` it is [N, H, S], and gets the "
      "inverse of each token's scale.");
  add("cache_v_quant_scales", &Op::value_quant_scales, "[P?, Q?, X]");
  add("cache_k_dequant_scales", &Op::key_dequant_scales, "[U?, Y]", "The inverses of the scales.");
  add("cache_v_dequant_scales", &Op::value_dequant_scales, "[U?, Y]");
  add("cache_k_zp", &Op::key_zero_points, "[V?, Z]", "The zero points of `cache_int4_zp`.");
  add("cache_v_zp", &Op::value_zero_points, "[V?, Z]");
  ignore("out_linear_shifts");
  ignore("out_linear_smooths");
  add("mask_offset", &Op::mask_offset, "[K]",
      "Two for each row: its first visible key, and the end of them. It replaces causality and the window.");
  ignore("kv_signal_data");
  add("q_norm_weight", &Op::query_norm, "[D]",
      "With both weights, each head is RMS-normalised after its rotation.");
  add("k_norm_weight", &Op::key_norm, "[D]");
  add("sinks", &Op::sinks, "[G]", "For each query head, a logit that joins the softmax and has no value.");
}

template <typename Op>
void DeclareWriting(Declare<Op>& op) {
  op.Arg("rms_norm_eps", &Op::epsilon)
      .Arg("cache_quant_type", &Op::format_name)
      .OneOf(kFormatList)
      .Arg("use_neox_rotary_style", &Op::is_neox, "",
           "A pair is channels j and j + R, and not 2j and 2j + 1.")
      .Arg("rope_3d", &Op::has_slot_tables, "", "Each slot has its own table in `rotary_embs`.");
}

template <typename Op>
void DeclareUnreadLimits(Declare<Op>& op) {
  op.Arg("max_input_length", &Op::unread_integer, "", "Not read.")
      .Arg("quant_max_bound", &Op::unread_float, "", "Not read.")
      .Arg("quant_min_bound", &Op::unread_float, "", "Not read.");
}

template <typename Op>
void DeclareVisibility(Declare<Op>& op) {
  op.Arg("causal", &Op::is_causal, "", "If false, each row sees all its slot's keys, whatever the window.")
      .Arg("sliding_window", &Op::window, "", "If positive, a row sees this many keys, its own included.");
}

}  // namespace fd
