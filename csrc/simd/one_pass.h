// A loss without a net, and its gradients, in one pass: each row goes from x to dx while it is in
// the cache, and the threads meet once. It takes plain labels and a mean or a sum, and is told the
// upstream gradient.
#pragma once

#include "simd/canonical.h"
#include "simd/named.h"
#include "simd/targets.h"

namespace lf::LF_TARGET {

// One thread's way from whole rows of z to their dz.
class WholeRowLoss {
 public:
  WholeRowLoss(const Call& call, const Targets& targets, const RowLoss& loss)
      : targets_(targets),
        loss_(loss),
        named_(call),
        classes_(call.input.cols + call.plus),
        width_(saved_layout(call).state),
        scale_(Real(call.upstream) / Real(targets.divisor)),
        has_link_(call.d_link),
        fields_(width_, Fill::kNothing),
        room_(loss.room_spans * round_up(classes_, kLanes), Fill::kNothing) {}

  // Returns `share` times a live row's loss. z is padded with −inf.
  Real with_gradient(Index row, Real* z, Real share = 1) {
    const Real scale = share * scale_;
    const Span span = targets_.span(row, 0, classes_, z, nullptr);
    zero(fields_, width_);
    RowState& state = *reinterpret_cast<RowState*>(&fields_[0]);
    state = {kLowest, z[span.label], targets_.label_weight(row)};
    named_.gather(span, state);
    const Real loss = loss_.with_gradient(state, span, scale, room_);
    named_.add_gradient(state, span, scale, z);
    if (has_link_) static_cast<const Canonical&>(loss_).add_link_gradient(state, scale, d_link);
    return share * loss;
  }

  double d_link[2 * kMaxTerms] = {};

 private:
  const Targets& targets_;
  const RowLoss& loss_;
  const Named named_;
  const Index classes_, width_;
  const Real scale_;
  const bool has_link_;
  const Buffer<Real> fields_, room_;
};

// The threads' gradients of the link, which are added in a fixed order.
class LinkSums {
 public:
  LinkSums(const Call& call, int parts)
      : d_link_(call.d_link), count_(2 * d_link_.cols), parts_(parts), sums_(parts * count_) {}

  void keep(int part, const WholeRowLoss& loss) const {
    for (Index i = 0; i < count_; ++i) sums_[part * count_ + i] = loss.d_link[i];
  }

  void write() const {
    for (Index i = 0; i < count_; ++i) {
      double total = 0;
      for (int part = 0; part < parts_; ++part) total += sums_[part * count_ + i];
      reals(d_link_)[i] = total;
    }
  }

 private:
  const Matrix& d_link_;
  const Index count_, parts_;
  const Buffer<double> sums_;
};

inline void run_one_pass(const Batch& batch, const Targets& targets, const RowLoss& loss,
                         Real* losses) {
  const Call& call = batch.call;
  const Index cols = call.input.cols, padded = round_up(cols, kLanes);
  const int parts = batch.tasks();
  const LinkSums links(call, parts);
  parallel(parts, call.threads, [&](int part) {
    const Buffer<Real> z(padded, Fill::kNothing), capped(call.softcap != 0 ? padded : 0);
    WholeRowLoss row_loss(call, targets, loss);
    const Range rows = piece(batch.live, 1, part, parts);
    for (Index row = rows.begin; row < rows.end; ++row) {
      load_logits(batch, row, 0, cols, -kInf, z, kLongSpan);
      if (call.softcap != 0) copy(z, padded, capped);
      losses[row] = row_loss.with_gradient(row, z);
      store_gradient(batch, row, 0, cols, capped, z, kLongSpan);
    }
    links.keep(part, row_loss);
  });
  links.write();
  batch.clear_ignored(call.d_input);
}

}  // namespace lf::LF_TARGET
