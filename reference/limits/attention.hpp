// The limits of attention, for a block of queries that meets the keys tile by tile.
//
// A kernel rounds the left operand of each product. Those errors are independent, so a product's
// error is a root-sum-square, rss(E, B) = sqrt(E^2 B^2), to which the result's own rounding adds.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "reference/limits/precision.hpp"
#include "reference/limits/rounded_scores.hpp"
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
// For 16-bit data, tanh may come from the GPU's own instruction, which has this relative error.
inline constexpr double kCheapTanh = 0x1p-11;
// Otherwise it is off by this many w of 1, as when it is made from an exponential.
inline constexpr double kTanh = 2;
// Each query head's dk and dv may be rounded before they are summed, and may then cancel.
inline constexpr double kHeadParts = 2.5;
// Where the lse under test stands in for the true one, P is off by this share of its limit.
inline constexpr double kGivenLse = 0.25;

// What holds for a whole sequence.
struct Setting {
  Precision precision;
  double scale;
  double softcap;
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

  // Of one key's dk or dv, from the variance that all blocks of queries have added up. `parts` has
  // a row for each query head.
  Row key_limit(double factor, const Array& parts, const Row& variance) const {
    const double running = precision.running_sum(queries * group);
    const Row of_terms =
        factor * ((1 + running / precision.unit(1)) * variance.sqrt() +
                  (precision.unit(queries * group) + running) * parts.colwise().sum().abs() +
                  std::sqrt(group) * precision.underflow);
    return of_terms.max(kHeadParts * precision.u * parts.square().colwise().sum().sqrt());
  }

  // What the softcap's tanh adds to the error of a capped score of this size, if it is a cheap one.
  double cheap_tanh(double score) const {
    return softcap > 0 && precision.narrow ? kCheapTanh * score : 0;
  }
};

// What the errors of a query's softmax depend on, or bounds on that.
struct RowSizes {
  int64_t keys = 0;  // With the sink.
  double norms = 0;  // |q| times the largest |k|.
  double score = 0;  // The largest, by its size.
  double lse = 0;
};

// The errors of the softmax, row by row.
class SoftmaxErrors {
 public:
  SoftmaxErrors(const Setting& setting, int64_t head_dim, const std::vector<RowSizes>& rows)
      : setting_(setting),
        unit_(Column::Constant(std::ssize(rows), setting.precision.u)),
        lse_(Column::Zero(std::ssize(rows))) {
    const Precision& precision = setting.precision;
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      const RowSizes& row = rows[i];
      if (row.keys == 0) continue;
      const double uncancelled = std::abs(setting.scale) * row.norms + std::abs(row.lse);
      const double walk = std::sqrt(head_dim) * row.score;
      const double score_error =
          precision.w * (kScore * uncancelled + kScoreWalk * walk + kTanh * setting.softcap);
      unit_[i] = precision.unit(row.keys) + score_error + precision.running_sum(row.keys);
      lse_[i] = kLse * (score_error + precision.w * (kSteps + std::sqrt(row.keys)));
      lse_[i] += kOutput * precision.running_sum(row.keys) + precision.score_u * std::abs(row.lse);
      if (precision.narrow) lse_[i] += kCheapExponential;
      // That error is a bound, and is counted several times over in o.
      unit_[i] += setting.cheap_tanh(row.score) / 2;
      lse_[i] += 2 * setting.cheap_tanh(row.score);
    }
  }

  const Setting& setting() const { return setting_; }
  const Column& lse_limit() const { return lse_; }
  const Column& unit() const { return unit_; }

  void allow_for_given_lse() { unit_ += kGivenLse * lse_; }

  void allow_for(RoundedScores rounded) {
    lse_ += rounded.lse;
    moved_ = std::move(rounded.p);
  }
  void keep_columns(const std::vector<int64_t>& columns) {
    if (moved_.size() > 0) moved_ = moved_(Eigen::indexing::all, columns).eval();
  }

  // How far rounded scores can move the tile of P that starts at a column.
  auto moved(const Array& p, int64_t column) const { return moved_.middleCols(column, p.cols()); }

  // Of such a tile.
  Array weight_error(const Array& p, int64_t column) const {
    const double least = setting_.precision.underflow;
    Array error = p.colwise() * unit_ + kNegligibleWeight;
    if (least > kNegligibleWeight) error += setting_.underflow(p, least);
    if (moved_.size() > 0) error += kMovedShare * moved(p, column);
    return error;
  }

  // Of a sum over the keys, whose terms' errors have added up to `variance`.
  Array sum_error(const Array& sum, const Array& variance) const {
    return variance.sqrt() + sum.abs().colwise() * unit_ + setting_.precision.underflow;
  }

  // A tile's part of the variance of o.
  Array output_variance(const Array& p, int64_t column, const Array& v) const {
    return matmul(weight_error(p, column).square(), v.square());
  }

  // Of an o that is given, so that P is not at hand: as though one key of average size had all the
  // weight, and as much again as o for a larger one.
  Array given_output_error(const Array& o, const Row& v_rms) const {
    return ((2 * o.abs()).rowwise() + v_rms).colwise() * unit_ + setting_.precision.underflow;
  }

 private:
  Setting setting_;
  Column unit_;  // The relative error of a row's weights.
  Column lse_;
  Array moved_;  // Empty unless the scores are declared to have 16 bits.
};

// The variances of P and dS in one tile.
struct TileVariances {
  Array p, ds;
};

class GradientErrors {
 public:
  GradientErrors(const SoftmaxErrors& softmax, const Array& q, const Array& d_o, const Array& o,
                 const Array& o_error)
      : softmax_(softmax),
        scale_(softmax.setting().scale),
        q_squared_((scale_ * q).square()),
        d_o_squared_(d_o.square()),
        delta_(norms(d_o * o_error)),
        mean_dp_((d_o * o).rowwise().sum()),
        dq_variance_(Array::Zero(q.rows(), q.cols())),
        mean_key_(dq_variance_) {}

  TileVariances add_tile(const Array& k, const Array& p, int64_t column,
                         const ops::attention::Gradients& g) {
    const Setting& setting = softmax_.setting();
    // dS may be rounded before it is scaled, or after. Under a softcap, the scale may be that of
    // tanh's argument, as in FlashAttention-2.
    const double scale = std::abs(scale_) / std::max(setting.softcap, 1.0);
    const double least = setting.precision.underflow / std::clamp(scale, setting.precision.u, 1.0);
    const Array p_error = softmax_.weight_error(p, column);
    Array ds_error = p_error * g.dp.abs() + p.colwise() * delta_;
    if (const double u = setting.precision.score_u; u > 0) {
      // dP is rounded too, before its mean is taken off.
      const auto moved = softmax_.moved(p, column);
      ds_error += u * (p + moved) * (g.dp.abs().colwise() + mean_dp_.abs());
      ds_error += kMovedShare * (moved.colwise() * delta_);
    }
    if (setting.softcap > 0) {
      // The slope is 1 - tanh^2, which cancels where a score is capped hard.
      const double tanh_error =
          setting.cheap_tanh(1) + kTanh * setting.precision.w + setting.precision.score_u;
      const Array slope_error = 2 * tanh_error * (1 - g.slope);
      ds_error = ds_error * (g.slope + slope_error) + slope_error * p * g.dp.abs();
    }
    ds_error += setting.underflow(g.ds, least);
    TileVariances tile{p_error.square(), ds_error.square()};
    dq_variance_ += matmul(tile.ds, (scale_ * k).square());
    mean_key_ += scale_ * matmul(setting.softcap > 0 ? Array(p * g.slope) : p, k);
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
  Column mean_dp_;
  Array dq_variance_;
  Array mean_key_;
};

// The gradient of one head's sink, as its queries add to it.
class SinkGradient {
 public:
  explicit SinkGradient(int64_t width) : shared_(Row::Zero(width)) {}

  // `weight` is the sink's share of the row, and `unit` the relative error of that.
  void add(double term, double weight, double unit, const Row& d_o, const Row& o_error) {
    const Row errors = weight * d_o * o_error;
    const double floor = kNegligibleWeight * (d_o * o_error).abs().sum() / unit;
    value_ += term;
    variance_ += errors.square().sum() + std::pow(unit * term, 2) + floor * floor;
    shared_ += errors;
  }
  void add(const SinkGradient& other) {
    value_ += other.value_;
    variance_ += other.variance_;
    shared_ += other.shared_;
  }

  double value() const { return value_; }
  double limit(const Precision& precision, int64_t queries) const {
    const double unit = precision.unit(queries) + precision.running_sum(queries);
    return kScoreGradient * (std::sqrt(variance_ + shared_.square().sum()) +
                             unit * std::abs(value_) + precision.underflow);
  }

 private:
  double value_ = 0;
  double variance_ = 0;
  Row shared_;  // Rows that have the same o round it alike, so those errors add up.
};

}  // namespace seamcheck::reference::limits::attention
