// Each op's passes on one rank. A backward pass keeps nothing from the forward pass but its
// outputs. Output padding is written elsewhere, except by the ops that move rows.
#pragma once

#include "optimized/parallel/rank.hpp"

namespace seamcheck::optimized::parallel {

// The op has its defaults filled in. These throw Unsupported if the scheme cannot serve it.
void forward(Rank& rank, const PartitionOp& op, const PartitionOp::Tensors& t);
void backward(Rank& rank, const PartitionOp& op, const PartitionOp::Tensors& t);
void forward(Rank& rank, const RollOp& op, const RollOp::Tensors& t);
void backward(Rank& rank, const RollOp& op, const RollOp::Tensors& t);
void forward(Rank& rank, const Conv1dOp& op, const Conv1dOp::Tensors& t);
void backward(Rank& rank, const Conv1dOp& op, const Conv1dOp::Tensors& t);
void forward(Rank& rank, const AttentionOp& op, const AttentionOp::Tensors& t);
void backward(Rank& rank, const AttentionOp& op, const AttentionOp::Tensors& t);
void forward(Rank& rank, const QsaCompressOp& op, const QsaCompressOp::Tensors& t);
void forward(Rank& rank, const QsaSelectOp& op, const QsaSelectOp::Tensors& t);
void forward(Rank& rank, const QsaAttentionOp& op, const QsaAttentionOp::Tensors& t);
void backward(Rank& rank, const QsaAttentionOp& op, const QsaAttentionOp::Tensors& t);
void forward(Rank& rank, const QsaOp& op, const QsaOp::Tensors& t);
void backward(Rank& rank, const QsaOp& op, const QsaOp::Tensors& t);
void forward(Rank& rank, const GdnOp& op, const GdnOp::Tensors& t);
void backward(Rank& rank, const GdnOp& op, const GdnOp::Tensors& t);
void forward(Rank& rank, const RopeOp& op, const RopeOp::Tensors& t);
void backward(Rank& rank, const RopeOp& op, const RopeOp::Tensors& t);
void forward(Rank& rank, const LossOp& op, const LossOp::Tensors& t);
void backward(Rank& rank, const LossOp& op, const LossOp::Tensors& t);

// What dense and sparse attention share. The first leaves an absent `dsinks` alone.
void differentiate_sinks(Rank& rank, SinkGradient arguments, const View& sinks, const View& dsinks);
float softcap_of(double option);

// From the whole tensor, padding included.
RowRuns runs_into_shard(const Shards& shards, int rank);

}  // namespace seamcheck::optimized::parallel
