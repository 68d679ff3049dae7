// The scale of the errors in the entries of a state or its gradient, or in one row of them.
#pragma once

#include <algorithm>
#include <cmath>

#include "reference/limits/gdn.hpp"

namespace seamcheck::reference::limits::gdn {

inline double square(double x) { return x * x; }

class EntryScale {
 public:
  EntryScale(double initial, double floor, const Precision& precision)
      : peak_(initial), floor_(floor), state_u_(precision.state_u), unit_(precision.unit(1)) {}

  void decay(double factor) {
    peak_ *= factor;
    writes_ *= square(factor) * (1 - 1.0 / kChunk);
    roundings_ *= square(factor);
    lost_ *= factor;
    shrinkage_ = 1 - factor;
  }
  void write(double size, double new_state) {
    writes_ += square(size);
    peak_ = std::max(peak_, new_state);
    const double rounding = state_u_ * new_state;
    const double change = size + shrinkage_ * new_state;
    roundings_ += square(rounding);
    if (change < 2 * rounding) lost_ += std::min(change, rounding);
  }
  // The error of a reading along `k` lies in the entries too.
  void include(double reading, double k, double root_k) {
    if (k > 0) peak_ = std::max(peak_, reading / (k * root_k));
  }
  double value() const {
    const double declared = kStateRounding * (std::sqrt(roundings_) + lost_) / (kOutput * unit_);
    return std::max(peak_, kWriteShare * std::sqrt(writes_)) + floor_ + declared;
  }

 private:
  double peak_;
  double floor_;
  double state_u_;
  double unit_;
  double writes_ = 0;     // A sum of squares.
  double shrinkage_ = 0;  // By the latest decay.
  // Of a state in 16 bits: the sum of its roundings' squares, and the changes that it has missed.
  double roundings_ = 0;
  double lost_ = 0;
};

}  // namespace seamcheck::reference::limits::gdn
