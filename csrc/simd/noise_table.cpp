// The steps of legendretron_fast/reference/noise_table.py. Each takes a few numbers for each row or
// class, which is little beside the logits, so only the look-up is worth threads.
#include "noise.h"
#include "runtime.h"
#include "simd/convert.h"
#include "simd/math.h"

namespace lf::LF_TARGET {
namespace {

static_assert(kSlots % kLanes == 0);
constexpr Real kPart = Real(1) / kUnit;

// One label's line of the table.
struct Line {
  Line(const Noise& noise, Index label)
      : counts(noise.counts + label * kColumns),
        rivals(noise.rivals + label * (kSlots - 1)),
        classes(noise.classes) {}

  // The class in a rival's slot, or −1.
  Index source(int slot) const {
    const Index rival = rivals[slot - 1];
    return counts[slot] > 0 && rival >= 0 && rival < classes ? rival : -1;
  }
  Index cap() const { return (counts[0] + kPriorOwn * kUnit) / 5 * 4; }

  Index* const counts;
  std::int32_t* const rivals;
  const Index classes;
};

bool is_class(const Noise& noise, Index label) { return label >= 0 && label < noise.classes; }

void look_up_row(const Noise& noise, Index row, Real uniform) {
  const Index label = is_class(noise, noise.labels[row]) ? noise.labels[row] : 0;
  const Line line(noise, label);
  Index* const sources = noise.sources + row * kSlots;
  Real* const rates = reals(noise.rates) + row * (kSlots + 2);
  const Index cap = line.cap();
  const Real own = line.counts[0] * kPart;
  Real shares[kSlots] = {own + kPriorOwn}, sizes[kSlots] = {Real(noise.totals[label])}, squares = 0;
  sources[0] = label;
  for (int k = 1; k < kSlots; ++k) {
    const Index source = sources[k] = line.source(k);
    const Real count = line.counts[k] * kPart;
    squares += count * count;
    shares[k] = source < 0 ? 0 : least(line.counts[k], cap) * kPart;
    sizes[k] = noise.totals[source < 0 ? 0 : source];
  }
  for (int k = 0; k < kSlots; k += kLanes) {
    store(rates + k,
          (1 - uniform) * load(shares + k) / (load(sizes + k) * kPart + Real(kPriorOwn)));
  }
  rates[kSlots] = uniform / noise.classes;
  rates[kSlots + 1] = max(1 - Real(kCap) * (own + Real(kDoubt)) / Real(__builtin_sqrt(squares)), 0);
}

void look_up(const Noise& noise, int threads) {
  const Real classes = noise.classes, stray = noise.totals[noise.classes] * kPart;
  const Real total = noise.totals[noise.classes + 1] * kPart;
  const Real uniform =
      (stray + kPriorStray * classes) / (total + (kPriorOwn + kPriorStray) * classes);
  const int parts = noise.rows < 256 ? 1 : threads;
  parallel(parts, threads, [&](int part) {
    const Range rows = piece(noise.rows, 1, part, parts);
    for (Index row = rows.begin; row < rows.end; ++row) look_up_row(noise, row, uniform);
  });
}

// Returns whether the row counts.
bool tally_row(const Noise& noise, Index row) {
  const Index label = noise.labels[row], *const sources = noise.sources + row * kSlots;
  const Real* const rates = reals(noise.rates) + row * (kSlots + 2);
  const Real* const fields = reals(noise.evidence) + row * (kEvidenceFields + kSlots);
  const Real total = fields[1], sharp = fields[2], stray = rates[kSlots] * sharp;
  if (!is_class(noise, label) || !(total >= 1)) return false;
  Real parts[kSlots];
  Vec sum = {};
  for (int k = 0; k < kSlots; k += kLanes) {
    store(parts + k, load(rates + k) * exp(4 * load(fields + kEvidenceFields + k)));
    sum += load(parts + k);
  }
  const Real scale = kUnit / (total * total * (sum_lanes(sum) + stray));
  const Line line(noise, label);
  const Index best = fields[3];
  bool held = label == best;
  line.counts[0] += Index(parts[0] * scale);
  for (int k = 1; k < kSlots; ++k) {
    held |= sources[k] == best;
    line.counts[k] += sources[k] == line.rivals[k - 1] ? Index(parts[k] * scale) : 0;
  }
  line.counts[kStray] += Index(stray * scale);
  const Index claim = held ? 0 : Index(stray * scale / sharp);
  if (claim > 0 && claim * kUnit + best > line.counts[kClaim]) {
    line.counts[kClaim] = claim * kUnit + best;
  }
  return true;
}

void grant_claim(const Line& line, Index label) {
  const Index claim = line.counts[kClaim] / kUnit, claimant = line.counts[kClaim] % kUnit;
  line.counts[kClaim] = 0;
  int weakest = 1;
  bool held = claimant == label;
  for (int k = 1; k < kSlots; ++k) {
    held |= line.source(k) == claimant;
    if (line.counts[k] < line.counts[weakest]) weakest = k;
  }
  if (held || claim <= line.counts[weakest]) return;
  line.counts[kStray] -= least(claim - line.counts[weakest], line.counts[kStray]);
  line.counts[weakest] = claim;
  line.rivals[weakest - 1] = claimant;
}

// count · fade / 2³², from products of 32-bit numbers, which every vector unit has.
LF_INLINE Index faded(Index count, std::uint32_t fade) {
  const std::uint32_t high = count >> 32, low = std::uint32_t(count) >> 1;
  return std::uint64_t(high) * fade + (std::uint64_t(low) * fade >> 31);
}

void settle(const Noise& noise) {
  const Index classes = noise.classes, rows = *noise.counted;
  const std::uint32_t fade = (rows << 32) / (rows + kMemory * classes);
  Index* const totals = noise.totals;
  for (Index i = 0; i < classes; ++i) totals[i] = 0;
  Index stray = 0, total = 0;
  for (Index label = 0; label < classes; ++label) {
    const Line line(noise, label);
    if (line.counts[kClaim] != 0) grant_claim(line, label);
    for (int k = 0; k < kSlots; ++k) total += line.counts[k] -= faded(line.counts[k], fade);
    stray += line.counts[kStray] -= faded(line.counts[kStray], fade);
    totals[label] += line.counts[0];
    const Index cap = line.cap();
    for (int k = 1; k < kSlots; ++k) {
      if (const Index source = line.source(k); source >= 0) {
        totals[source] += least(line.counts[k], cap);
      }
    }
  }
  totals[classes] = stray;
  totals[classes + 1] = total + stray;
}

}  // namespace

void run_noise_table(NoiseStep step, const Call& call, const Noise& noise) {
  if (step == NoiseStep::kLookUp) return look_up(noise, call.threads);
  if (step == NoiseStep::kSettle) return settle(noise);
  parallel(1, 1, [&](int) {  // for its flush of subnormal numbers
    *noise.counted = 0;
    for (Index row = 0; row < noise.rows; ++row) *noise.counted += tally_row(noise, row);
  });
}

}  // namespace lf::LF_TARGET
