// The SVM's weight matrix, and its products with sparse rows.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace lf::svc {

// The columns strictly increase, so a row with as many entries as features is dense.
struct Row {
  const int32_t* columns;
  const double* values;
  size_t size;
};

// A few classes are read and updated in the caller's classes × features array. To score all of
// them, `freeze` makes a copy in which neighbouring classes share a cache line.
class Weights {
  static constexpr size_t kPanel = 16;  // classes scored at once: eight 128-bit accumulators

 public:
  Weights(double* data, size_t classes, size_t features)
      : data_(data), classes_(classes), features_(features), panels_(padded_classes() * features) {
    std::fill_n(data, classes * features, 0.0);
  }

  size_t padded_classes() const { return (classes_ + kPanel - 1) / kPanel * kPanel; }

  double dot(const Row& x, size_t label) const {
    const double* w = data_ + label * features_;
    double sums[4] = {};
    size_t f = 0;
    if (x.size == features_) {
      for (; f + 4 <= x.size; f += 4)
        for (size_t l = 0; l < 4; ++l) sums[l] += x.values[f + l] * w[f + l];
    } else {
      for (; f + 4 <= x.size; f += 4)
        for (size_t l = 0; l < 4; ++l) sums[l] += x.values[f + l] * w[x.columns[f + l]];
    }
    for (; f < x.size; ++f) sums[0] += x.values[f] * w[x.columns[f]];
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
  }

  void add(const Row& x, double scale, size_t label) {
    double* w = data_ + label * features_;
    if (x.size == features_) {
      for (size_t f = 0; f < x.size; ++f) w[f] += scale * x.values[f];
    } else {
      for (size_t f = 0; f < x.size; ++f) w[x.columns[f]] += scale * x.values[f];
    }
  }

  // Copies one class to [panel][feature][class in the panel], and returns its squared norm.
  double freeze(size_t label) {
    const double* w = data_ + label * features_;
    double* panel = panels_.data() + label / kPanel * kPanel * features_;
    double squares = 0;
    for (size_t f = 0; f < features_; ++f) {
      panel[f * kPanel + label % kPanel] = w[f];
      squares += w[f] * w[f];
    }
    return squares;
  }

  // Writes `padded_classes()` scores, from the frozen copy.
  void score_all(const Row& x, double* scores) const {
    using Pair = double __attribute__((vector_size(16), aligned(8), may_alias));
    for (size_t j = 0; j < classes_; j += kPanel) {
      const double* panel = panels_.data() + j * features_;
      Pair sums[kPanel / 2] = {};
      for (size_t f = 0; f < x.size; ++f) {
        const Pair* w = reinterpret_cast<const Pair*>(panel + size_t(x.columns[f]) * kPanel);
        for (size_t l = 0; l < kPanel / 2; ++l) sums[l] += x.values[f] * w[l];
      }
      for (size_t l = 0; l < kPanel / 2; ++l) reinterpret_cast<Pair*>(scores + j)[l] = sums[l];
    }
  }

 private:
  double* const data_;
  const size_t classes_, features_;
  std::vector<double> panels_;
};

}  // namespace lf::svc
