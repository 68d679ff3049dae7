// The functions behind cpu_kernels(). Those without a context need no workspace.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"
#include "optimized/offsets.hpp"

namespace seamcheck::optimized::cpu {

void read_offsets(const ReadOffsets& args);
void move_rows(const MoveRows& args);
void sum_rows(const SumRows& args);
void attention_forward(const AttentionForward& args);
void attention_backward(const AttentionBackward& args, Context& context);
void norm_rotate(const NormRotate& args);
void select_blocks(const SelectBlocks& args);
void sparse_attention_forward(const SparseAttentionForward& args);
void sparse_attention_backward(const SparseAttentionBackward& args, Context& context);
void gdn_forward(const GdnForward& args);
void gdn_backward(const GdnBackward& args, Context& context);
void apply_transition(const ApplyTransition& args);
void conv_forward(const ConvForward& args);
void conv_backward(const ConvBackward& args);
void conv_cache(const ConvCache& args);
void conv_cache_gradient(const ConvCacheGradient& args);
void sink_gradient(const SinkGradient& args);
void rope(const Rope& args);
void loss_sums(const LossSums& args);
void loss_forward(const LossForward& args);
void loss_backward(const LossBackward& args);

}  // namespace seamcheck::optimized::cpu
