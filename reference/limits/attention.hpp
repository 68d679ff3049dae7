// The limits of attention, for a block of queries that meets the keys tile by tile.
//
// A kernel rounds the left operand of each product. Those errors are independent, so a product's
// error is a root-sum-square, rss(E, B) = sqrt(E^2 B^2), to which the result's own rounding adds.
#pragma once

#include <algorithm>
#include <cmath>

#include "reference/limits/precision.hpp"
#include "reference/ops/attention.hpp"

namespace seamcheck::reference::limits::attention {

// P, each rank's or head's partial result, and the result are rounded to the data's type.
inline constexpr double kOutput = 5;
// The same for dv, where a row's rounding of P can be alike for all keys, and heads are summed.
inline constexpr double kValueGradient = 7;
// So are dS, and the o from which rowsum(do * o) is taken.
inline constexpr double kScoreGradient = 7;  // dq and dk.
// Nothing on the way to lse is rounded to the data's type: not a scaled q, nor the summed P.
inline constexpr double kLse = 8;
// For 16-bit data, the exponentials may come from a polynomial with this relative error.
inline constexpr double kCheapExponential = 1e-4;
// A score is off by this many w of scale |q| |k| + |lse|.
inline constexpr double kScore = 3;
// If one channel makes a score large, adding each of the others rounds at that size.
inline constexpr double kScoreWalk = 0.75;

// What holds for a whole sequence.
struct Setting {
  Precision precision;
  double scale;
  int64_t group;  // Query heads for each key head.
  int64_t queries;
  int64_t keys;

  // What `operand` loses if it underflows below `least`. Entries that underflow to zero all err the
  // same way. Their sum is at most sqrt(n) times their root-sum-square, so they count that much
  // more.
  auto underflow(const Array& operand, double least) const {
    const double flushed = 1 + std::sqrt(std::max(keys, queries * group)) / kOutput;
    return (operand.abs() < least).select(flushed * operand.abs(), least);
  }

  // Of one key's dk or dv, from the variance that all blocks of queries have added up.
  Row key_limit(double factor, const Row& value, const Row& variance) const {
    // Each query head's part may be rounded before they are summed.
    return factor * (variance.sqrt() + precision.unit(queries * group) * value.abs() +
                     std::sqrt(group) * precision.underflow);
  }
};

// The errors of the softmax, row by row.
class SoftmaxErrors {
 public:
  SoftmaxErrors(const Setting& setting, const Column& q_norms, const Row& k_norms, int64_t head_dim,
                const Array& s, const ops::attention::Visible& visible, const Column& lse)
      : setting_(setting),
        unit_(Column::Constant(s.rows(), setting.precision.u)),
        lse_(Column::Zero(s.rows())) {
    const Precision& precision = setting.precision;
    for (int64_t i = 0; i < s.rows(); ++i) {
      const int64_t count = visible.row(i).count();
      if (count == 0) continue;
      const Row seen_norms = visible.row(i).select(k_norms, 0.0);
      const Row seen_scores = visible.row(i).select(s.row(i), 0.0);
      const double uncancelled =
          std::abs(setting.scale) * q_norms[i] * seen_norms.maxCoeff() + std::abs(lse[i]);
      const double walk = std::sqrt(head_dim) * seen_scores.abs().maxCoeff();
      const double score_error = precision.w * (kScore * uncancelled + kScoreWalk * walk);
      unit_[i] = precision.unit(count) + score_error;
      lse_[i] = kLse * (score_error + precision.w * (kSteps + std::sqrt(count)));
      if (precision.narrow) lse_[i] += kCheapExponential;
    }
  }

  const Setting& setting() const { return setting_; }
  const Column& lse_limit() const { return lse_; }

  // Of a tile of P.
  Array weight_error(const Array& p) const {
    const double least = setting_.precision.underflow;
    Array error = p.colwise() * unit_ + kNegligibleWeight;
    if (least > kNegligibleWeight) error += setting_.underflow(p, least);
    return error;
  }

  // Of a sum over the keys, whose terms' errors have added up to `variance`.
  Array sum_error(const Array& sum, const Array& variance) const {
    return variance.sqrt() + sum.abs().colwise() * unit_ + setting_.precision.underflow;
  }

  // A tile's part of the variance of o.
  Array output_variance(const Array& p, const Array& v) const {
    return matmul(weight_error(p).square(), v.square());
  }

 private:
  Setting setting_;
  Column unit_;  // The relative error of a row's weights.
  Column lse_;
};

// The variances of P and dS in one tile.
struct TileVariances {
  Array p, ds;
};

class GradientErrors {
 public:
  GradientErrors(const SoftmaxErrors& softmax, const Array& q, const Array& d_o,
                 const Array& o_error)
      : softmax_(softmax),
        scale_(softmax.setting().scale),
        q_squared_((scale_ * q).square()),
        d_o_squared_(d_o.square()),
        delta_(norms(d_o * o_error)),
        dq_variance_(Array::Zero(q.rows(), q.cols())),
        mean_key_(dq_variance_) {}

  TileVariances add_tile(const Array& k, const Array& p, const ops::attention::Gradients& g) {
    const Setting& setting = softmax_.setting();
    // dS may be rounded before it is scaled, or after.
    const double least =
        setting.precision.underflow / std::clamp(std::abs(scale_), setting.precision.u, 1.0);
    const Array p_error = softmax_.weight_error(p);
    Array ds_error = setting.underflow(g.ds, least);
    ds_error += p_error * g.dp.abs() + p.colwise() * delta_;
    TileVariances tile{p_error.square(), ds_error.square()};
    dq_variance_ += matmul(tile.ds, (scale_ * k).square());
    mean_key_ += scale_ * matmul(p, k);
    return tile;
  }

  // The block's parts of the variances of a tile's dk and dv.
  Array dk_variance(const TileVariances& tile) const {
    return matmul(tile.ds.transpose(), q_squared_);
  }
  Array dv_variance(const TileVariances& tile) const {
    return matmul(tile.p.transpose(), d_o_squared_);
  }

  // After the last tile.
  Array dq_limit(const Array& dq) const {
    return kScoreGradient *
           (softmax_.sum_error(dq, dq_variance_) + mean_key_.abs().colwise() * delta_);
  }

 private:
  const SoftmaxErrors& softmax_;
  double scale_;
  Array q_squared_;
  Array d_o_squared_;
  // Kernels take rowsum(do * o) from the rounded o. That error is the same for all keys of a row,
  // so it reaches dq through their mean under P.
  Column delta_;
  Array dq_variance_;
  Array mean_key_;
};

}  // namespace seamcheck::reference::limits::attention
