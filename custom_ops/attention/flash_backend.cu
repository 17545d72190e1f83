// The halves of `append_attention` that FastDeploy's flash backends call one by one.
#include "attention/served_attention.h"

namespace fd {
namespace {

struct SplitForPrefill : ServedAttention {
  Span<const int32_t> key_starts;
  int64_t key_tokens;
  TypedCube<AnyFloat> q, k, v;
  Rows<AnyFloat> rotated;

  int64_t QueryHeads(const Device& device) const { return QueryWidth(device) / head_size(); }
  int64_t HeadSize(const Device&) const { return head_size(); }

  void Run(const Device& device) const {
    RaiseDeferredFault();
    SplitForPrefill op = *this;
    op.out = {q.data, q.count, q.rows * q.width, q.rows * q.width, q.dtype};
    op.CheckOptions();
    AppendJob job = op.Appending();
    job.split = {rotated, k, v, key_starts};
    job.split.all.given = true;
    AppendTokens(device, job);
    GatherCachedTokens(device, job);
  }
};

template <typename Op>
void DeclareUnreadPrefillPlan(Declare<Op>& op) {
  for (const char* name : {"kv_batch_ids", "kv_tile_ids", "kv_num_blocks", "cache_batch_ids",
                           "cache_tile_ids", "cache_num_blocks"})
    op.Ignores(name);
}

PD_BUILD_STATIC_OP(gqa_rope_write_cache, SplitForPrefill)
    .Doc(
        R"(Rotate and cache the tokens of the slots that prefill, and give their queries, keys and values apart.

The arguments are those of `append_attention`. In `k` and `v`, a slot's cached tokens come before its new ones, which are not
quantised. The rows of other slots get zeros.)")
    .With(DeclareBatch<SplitForPrefill>)
    .With(DeclareOptionalTensors<SplitForPrefill>)
    .With(DeclareUnreadPrefillPlan)
    .Arg("cu_seqlens_k", &SplitForPrefill::key_starts, "[>=B+1]", "From `pre_cache_len_concat`.")
    .Arg("kv_token_num", &SplitForPrefill::key_tokens, "L2", "The rows of `k` and `v`.")
    .Range(0, INT32_MAX)
    .Arg("max_seq_len", &SplitForPrefill::unread_integer, "", "Not read.")
    .With(DeclareWriting<SplitForPrefill>)
    .Takes(
        "qkv, key_cache, value_cache, cu_seqlens_q, cu_seqlens_k, rotary_embs, seq_lens_this_time, "
        "seq_lens_encoder, "
        "seq_lens_decoder, batch_id_per_token, block_tables, kv_batch_ids, kv_tile_ids, kv_num_blocks, "
        "cache_batch_ids, "
        "cache_tile_ids, cache_num_blocks, q_norm_weight, k_norm_weight, cache_k_quant_scales, "
        "cache_v_quant_scales, "
        "cache_k_dequant_scales, cache_v_dequant_scales, cache_k_zp, cache_v_zp, kv_signal_data, "
        "kv_token_num, "
        "max_seq_len, rms_norm_eps, use_neox_rotary_style, cache_quant_type, rope_3d")
    .Sets(&SplitForPrefill::skips_decodes)
    .Size("G2", &SplitForPrefill::QueryHeads)
    .Size("D2", &SplitForPrefill::HeadSize)
    .Result("q", &SplitForPrefill::q, "[T, G2, D2]", "G2 heads of D.")
    .Result("k", &SplitForPrefill::k, "[L2, H, D2]")
    .Result("v", &SplitForPrefill::v, "[L2, H, D2]")
    .Result("qkv_out", &SplitForPrefill::rotated, "[T, C]", "`qkv` after the rotation and the norms.");

struct WriteDecodes : ServedAttention {
  Rows<AnyFloat> rotated;

  void Run(const Device& device) const {
    RaiseDeferredFault();
    WriteDecodes op = *this;
    op.qkv = rotated.As<const AnyFloat>();
    op.out = rotated;
    op.out.width = op.QueryWidth(device);
    op.draft_rows = INT32_MAX;
    op.CheckOptions();
    AppendTokens(device, op.Appending());
  }
};

PD_BUILD_STATIC_OP(decoder_write_cache_with_rope, WriteDecodes)
    .Doc(R"(Rotate the queries of the decoding slots in place, and append their keys and values to the cache.

The arguments are those of `append_attention`.)")
    .With(DeclareBatch<WriteDecodes>)
    .Arg("qkv", &WriteDecodes::rotated, "[T, C]", "All query heads, then the H key heads, then the values.")
    .With(DeclareOptionalTensors<WriteDecodes>)
    .With(DeclareWriting<WriteDecodes>)
    .With(DeclareUnreadLimits<WriteDecodes>)
    .Arg("cache_quant_type_str", &WriteDecodes::format_name)
    .OneOf(kFormatList)
    .Arg("speculate_decoder", &WriteDecodes::has_drafts, "",
         "Guesses past the end of the tables are dropped.")
    .Takes(
        "qkv, key_cache, value_cache, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, "
        "batch_id_per_token, "
        "cu_seqlens_q, block_tables, set_max_lengths, rotary_embs, qkv_bias, cache_k_quant_scales, "
        "cache_v_quant_scales, "
        "cache_k_dequant_scales, cache_v_dequant_scales, cache_k_zp, cache_v_zp, kv_signal_data, "
        "q_norm_weight, "
        "k_norm_weight, rms_norm_eps, cache_quant_type_str, use_neox_rotary_style, rope_3d, "
        "max_input_length, "
        "quant_max_bound, quant_min_bound, speculate_decoder")
    .Sets(&WriteDecodes::skips_prefills)
    .Sets(&WriteDecodes::is_given_output)
    .Returns("qkv");

struct AttendDecodes : ServedAttention {
  void Run(const Device& device) const {
    const int64_t width = QueryWidth(device);
    CheckOptions();
    AttentionJob job = Attending(Appending());
    job.q = qkv;
    job.q.width = width;
    job.expects_prefill = false;
    job.follows_any_kernel = true;
    CheckAttention(device, job, "qkv");
    Attend(device, job);
  }
};

template <typename Op>
void DeclareUnreadDecodePlan(Declare<Op>& op) {
  for (const char* name : {"tmp_workspace", "tmp_m", "tmp_d", "block_indices", "num_blocks", "chunk_size"})
    op.Ignores(name);
}

PD_BUILD_STATIC_OP(decode_unified_attention, AttendDecodes)
    .Doc(R"(Attend for the decoding slots, after `decoder_write_cache_with_rope`.

The arguments are those of `append_attention`. Other rows of `fmha_out` are left as they are.)")
    .With(DeclareBatch<AttendDecodes>)
    .With(DeclareOptionalTensors<AttendDecodes>)
    .With(DeclareUnreadDecodePlan)
    .Arg("fmha_out", &AttendDecodes::out, "[T, F]", "F is the width of the queries.")
    .With(DeclareWriting<AttendDecodes>)
    .With(DeclareUnreadLimits<AttendDecodes>)
    .Arg("max_tokens_per_batch", &AttendDecodes::unread_integer, "", "Not read.")
    .With(DeclareVisibility<AttendDecodes>)
    .Takes(
        "qkv, key_cache, value_cache, tmp_workspace, tmp_m, tmp_d, seq_lens_encoder, seq_lens_decoder, "
        "seq_lens_this_time, batch_id_per_token, cu_seqlens_q, block_tables, block_indices, num_blocks, "
        "chunk_size, "
        "set_max_lengths, attn_mask, cache_k_quant_scales, cache_v_quant_scales, cache_k_dequant_scales, "
        "cache_v_dequant_scales, cache_k_zp, cache_v_zp, mask_offset, sinks, fmha_out, cache_quant_type, "
        "max_input_length, quant_max_bound, quant_min_bound, max_tokens_per_batch, causal, sliding_window")
    .Sets(&AttendDecodes::skips_prefills)
    .Returns("fmha_out");

}  // namespace
}  // namespace fd
