// The noisy-label loss: cross-entropy's sweep, with a scale for each row and a correction for each
// slot. Threads take whole rows. legendretron_fast/reference/noisy.py has the mathematics.
#include "noise.h"
#include "simd/targets.h"

namespace lf::LF_TARGET {
namespace {

// The start of a row of `reference.noisy.evidence`. Each slot's z − top follows it.
struct Evidence {
  Real top, sum, sharp, best;
};
static_assert(sizeof(Evidence) == kEvidenceFields * sizeof(Real));

// The first position in a span that holds `value`, which one must.
Index find(const Real* z, Real value) {
  Index i = 0;
  while (!any_greater(load(z + i) == value ? splat(1) : Vec{}, Vec{})) i += kLanes;
  while (z[i] != value) ++i;
  return i;
}

class Row {
 public:
  Row(const Batch& batch, const Noise& noise, Index row)
      : batch_(batch),
        row_(row),
        slots_(noise.slots),
        label_(noise.labels[batch.source(row)]),
        sources_(noise.sources + batch.source(row) * slots_),
        rates_(reals(noise.rates) + batch.source(row) * (slots_ + 2)),
        gaps_(reals(noise.evidence) + batch.source(row) * (kEvidenceFields + slots_) +
              kEvidenceFields),
        seen_(*reinterpret_cast<Evidence*>(gaps_ - kEvidenceFields)) {}

  // Writes the evidence, from spans of `step` logits. The last span's exp(z − top) stays in `z`,
  // and under a softcap its z in `capped`, if that is given.
  void scan(Index step, Real* z, Real* capped) {
    const Index cols = batch_.call.input.cols;
    Evidence seen{kLowest, 0, 0, 0};
    for (Index k = 0; k < slots_; ++k) gaps_[k] = -kInf;
    for (Index col = 0; col < cols; col += step) {
      const Index n = least(step, cols - col), padded = round_up(n, kLanes);
      load_logits(batch_, row_, col, n, -kInf, z, kLongSpan);
      if (capped && batch_.call.softcap != 0) copy(z, padded, capped);
      each_slot(col, n, [&](Index k, Index at) { gaps_[k] = z[at]; });
      if (label_ >= col && label_ < col + n) own_ = z[label_ - col];
      const Real top = largest(z, padded, seen.top), shrink = exp(splat(seen.top - top))[0];
      if (top > seen.top) seen.best = col + find(z, top);
      double sums[2];
      Decay(top).sum(z, padded, sums, [z](Index i, Vec e, Vec* sum) {
        const Vec square = e * e;
        store(z + i, e);
        sum[0] += e;
        sum[1] += square * square;
      });
      seen.top = top;
      seen.sum = seen.sum * shrink + Real(sums[0]);
      seen.sharp = seen.sharp * (shrink * shrink) * (shrink * shrink) + Real(sums[1]);
    }
    for (Index k = 0; k < slots_; ++k) gaps_[k] -= seen.top;
    seen_ = seen;
  }

  // Finds each slot's posterior from the evidence. Returns the loss, if `scan` has run.
  Real close() {
    // Measured from the best slot, so that a table without a floor stays finite far from the top.
    const Index padded = round_up(slots_, kLanes);
    for (Index k = 0; k < padded; ++k) {
      posterior_[k] = k < slots_ && rates_[k] != 0 ? gaps_[k] : -kInf;
    }
    const Real lead = largest(posterior_, padded, kLowest);
    for (Index i = 0; i < padded; i += kLanes)
      store(posterior_ + i, exp(load(posterior_ + i) - lead));
    Real mixed = 0;
    for (Index k = 0; k < slots_; ++k) mixed += posterior_[k] *= rates_[k];

    const Real log_sum = log(seen_.sum), normaliser = seen_.top + log_sum;
    const Real log_mixed = log(mixed) + lead - log_sum, log_floor = log(rates_[slots_]);
    const bool floor_leads = log_floor > log_mixed;
    const Real high = floor_leads ? log_floor : log_mixed,
               low = floor_leads ? log_mixed : log_floor;
    const Real ratio = low == -kInf ? 0 : exp(low - high);
    const Real share = mixed == 0 ? 0 : (floor_leads ? ratio : 1) / (1 + ratio);
    const Real unit = mixed == 0 ? 0 : share / mixed, z_loss = batch_.call.z_loss;
    for (Index k = 0; k < slots_; ++k) posterior_[k] *= unit;

    plain_ = rates_[slots_ + 1];
    factor_ = (share + plain_ + (z_loss == 0 ? 0 : 2 * z_loss * normaliser)) / seen_.sum;
    Real loss = -(high + log1p(splat(ratio))[0]);
    if (plain_ != 0) loss += plain_ * ((seen_.top - own_) + log_sum);
    return z_loss == 0 ? loss : loss + z_loss * normaliser * normaliser;
  }

  // Turns a span's exp(z − top) into scale · ∂loss/∂z.
  void gradient(Index col, Index n, Real scale, Real* e) const {
    const Real factor = scale * factor_;
    for (Index i = 0; i < n; i += kLanes) store(e + i, factor * load(e + i));
    each_slot(col, n, [&](Index k, Index at) { e[at] -= scale * posterior_[k]; });
    if (label_ >= col && label_ < col + n) e[label_ - col] -= scale * plain_;
  }

  Real top() const { return seen_.top; }

 private:
  // Calls body(slot, position in the span) for the slots whose class is in it.
  template <class Body>
  LF_INLINE void each_slot(Index col, Index n, const Body& body) const {
    for (Index k = 0; k < slots_; ++k) {
      const std::uint64_t at = std::uint64_t(sources_[k]) - std::uint64_t(col);
      if (at < std::uint64_t(n)) body(k, at);
    }
  }

  const Batch& batch_;
  const Index row_, slots_, label_;
  const Index* const sources_;
  const Real* const rates_;
  Real* const gaps_;
  Evidence& seen_;
  Real own_ = 0, plain_ = 0, factor_ = 0, posterior_[kMaxSlots];
};

// Calls body(live row, z, capped), with room for `span` logits in each of the two.
template <class Body>
void each_row(const Batch& batch, Index span, const Body& body) {
  const Index padded = round_up(span, kLanes);
  const int parts = batch.pieces(batch.live * (batch.call.input.cols / 4 + 100));
  parallel(parts, batch.call.threads, [&](int part) {
    const Buffer<Real> memory(2 * padded, Fill::kNothing);
    const Range rows = piece(batch.live, 1, part, parts);
    for (Index row = rows.begin; row < rows.end; ++row) body(row, memory, memory + padded);
  });
}

// With `d_input`, each row goes on to its gradient for an upstream gradient of 1 while it is
// cached.
void forward(const Batch& batch, const Targets& targets, const Noise& noise) {
  const Call& call = batch.call;
  const Index cols = call.input.cols, span = call.d_input ? cols : kLongSpan;
  const Buffer<Real> losses(batch.live, Fill::kNothing);
  if (batch.live < noise.rows) zero(reals(noise.evidence), noise.evidence.cols);
  each_row(batch, span, [&](Index index, Real* z, Real* capped) {
    Row row(batch, noise, index);
    row.scan(span, z, call.d_input ? capped : nullptr);
    losses[index] = targets.label_weight(index) * row.close();
    if (!call.d_input) return;
    row.gradient(0, cols, targets.label_weight(index) / Real(targets.divisor), z);
    store_gradient(batch, index, 0, cols, capped, z, kLongSpan);
  });
  write_losses(batch, losses, targets.divisor);
}

void backward(const Batch& batch, const Targets& targets, const Noise& noise) {
  const Index cols = batch.call.input.cols;
  each_row(batch, kLongSpan, [&](Index index, Real* e, Real* z) {
    Row row(batch, noise, index);
    row.close();
    const Real scale = targets.scale(index) * targets.label_weight(index), top = row.top();
    for (Index col = 0; col < cols; col += kLongSpan) {
      const Index n = least(kLongSpan, cols - col);
      load_logits(batch, index, col, n, -kInf, z, kLongSpan);
      Decay(top).each(z, round_up(n, kLanes), [e](Index i, Vec value) { store(e + i, value); });
      row.gradient(col, n, scale, e);
      store_gradient(batch, index, col, n, z, e, kLongSpan);
    }
  });
}

}  // namespace

void run_noisy(NoiseStep step, const Call& call, const Noise& noise) {
  const Batch batch(call);
  const Targets targets(batch, false);
  (step == NoiseStep::kBackward ? backward : forward)(batch, targets, noise);
  batch.clear_ignored(call.d_input);
}

}  // namespace lf::LF_TARGET
