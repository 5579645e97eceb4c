// legendretron_fast/reference/noise_gates.py, whose names and constants these are.
#pragma once

#include "noise.h"
#include "simd/vec.h"

namespace lf::LF_TARGET {

constexpr Real kPart = Real(1) / kUnit;
constexpr Real kHonest = 0.9, kFloorGain = 9, kBlend = 0.9, kBound = 0.5;
constexpr Index enough_credit(Index classes) { return 170 + classes / 16; }
constexpr Index averaged_rows(Index classes) { return 10 * classes + 500; }

// What follows the classes' totals.
struct Sums {
  Index stray, counts, own, seen, aged, credit, averages[kGates - 1];
};
static_assert(sizeof(Sums) == (kSums + kGates) * sizeof(Index));

inline Sums& sums_of(const Noise& noise) {
  return *reinterpret_cast<Sums*>(noise.totals + noise.classes);
}

class Gates {
 public:
  Gates(const Sums& sums, Index classes) : sure_(sums.averages[0] / Real(kFine)) {
    const Real weight = sums.averages[1], d = weight > 0 ? sums.averages[2] / weight : 0;
    const Real wrong = sums.counts - sums.own, seen = sums.seen * kPart;
    const Real steadiness = wrong > 0 ? d * sums.counts / wrong : 1;
    const bool settled = seen >= 50 * classes + 500 && steadiness >= Real(0.8) && d < Real(0.6);
    const bool open = settled || sums.credit >= enough_credit(classes) * kUnit;
    const Real old = ramp(seen / (500 * classes + 1000), 1, 2) * ramp(sure_, 0.55, 0.7);
    const Real steady = open * ramp(old + (1 - old) * steadiness, 0.4, 0.65);
    trust = steady * ramp(d, 0.02, 0.08);
    const Real early = ramp(seen / classes, 70, 45) * ramp(steadiness, 0.75, 0.85);
    heavy_ = steady * ramp(d + Real(0.1) * sure_ + Real(0.07) * early, 0.19, 0.25);
    youth_ = 250 * classes / max(seen, 1);
  }

  Real push(Real contest) const {
    return heavy_ * ramp(sure_ * (1 + youth_ * ramp(contest, 0.4, 0.15)), 0.5, 0.8);
  }

  Real trust;

 private:
  static Real ramp(Real x, double from, double to) {
    const Real share = (x - Real(from)) * Real(1 / (to - from));
    return share > 1 ? 1 : max(share, 0);
  }

  Real sure_, heavy_, youth_;
};

// `added` holds the batch's rows, and then its terms of the four numbers.
inline void settle_gates(Sums& sums, Index classes, Index* added) {
  if (added[0] == 0) return;
  const Index enough = enough_credit(classes) * kUnit, credit = sums.credit + added[1];
  sums.credit = sums.credit >= enough || credit >= enough ? 2 * enough : credit > 0 ? credit : 0;
  const double kept = averaged_rows(classes) * kUnit;
  for (int k = 0; k < kGates - 1; ++k) {
    sums.averages[k] = (sums.averages[k] * kept + added[k + 2] * double(kFine)) / (kept + added[0]);
  }
  for (int k = 0; k <= kGates; ++k) added[k] = 0;
}

}  // namespace lf::LF_TARGET
