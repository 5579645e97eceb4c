// One call of the noisy-label loss or of its table, as plain data. The mathematics is in
// legendretron_fast/reference/noisy.py and noise_table.py, whose names and constants these are.
#pragma once

#include "call.h"

namespace lf {

constexpr int kMaxSlots = 64;
constexpr int kEvidenceFields = 4;

constexpr int kSlots = 16, kStray = kSlots, kClaim = kSlots + 1, kColumns = kSlots + 2;
constexpr Index kUnit = Index{1} << 24, kMemory = 400;
constexpr Index kPriorOwn = 10, kPriorStray = 10;
constexpr double kCap = 0.8, kDoubt = 2;

enum class NoiseStep { kForward, kBackward, kWithGradient, kLookUp, kTally, kSettle };

// What the steps take beside a `Call`. All of it is contiguous.
struct Noise {
  Index rows = 0, slots = 0;
  const Index* labels = nullptr;
  Index* sources = nullptr;  // (rows, slots)
  Matrix rates, evidence;    // (rows, slots + 2) and (rows, kEvidenceFields + slots)

  Index classes = 0;
  std::int32_t* rivals = nullptr;  // (classes, kSlots − 1)
  Index* counts = nullptr;         // (classes, kColumns)
  Index* totals = nullptr;         // (classes + 2)
  Index* counted = nullptr;        // the rows that `kTally` took, for `kSettle`
};

}  // namespace lf
