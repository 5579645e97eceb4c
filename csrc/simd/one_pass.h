// A loss without a net, and its gradients, in one pass: each row goes from x to dx while it is in
// the cache, and the threads meet once. It takes plain labels and a mean or a sum, and the upstream
// gradient is 1.
#pragma once

#include "simd/canonical.h"
#include "simd/targets.h"

namespace lf::LF_TARGET {

inline void run_one_pass(const Batch& batch, const Targets& targets, const RowLoss& loss,
                         Real* losses) {
  const Call& call = batch.call;
  const Index cols = call.input.cols, padded = round_up(cols, kLanes);
  const Index width = saved_layout(call).state, links = 2 * call.d_link.cols;
  const Real scale = 1 / Real(targets.divisor);
  const int parts = batch.tasks();
  const Buffer<double> link_sums(parts * links);

  parallel(parts, call.threads, [&](int part) {
    const Buffer<Real> memory((2 + loss.room_spans) * padded + width, Fill::kNothing);
    Real *const z = memory, *const capped = z + padded, *const room = capped + padded;
    Real* const fields = room + loss.room_spans * padded;
    RowState& state = *reinterpret_cast<RowState*>(fields);
    double sums[2 * kMaxTerms] = {};
    const Range rows = piece(batch.live, 1, part, parts);
    for (Index row = rows.begin; row < rows.end; ++row) {
      load_logits(batch, row, 0, cols, -kInf, z, kLongSpan);
      if (call.softcap != 0) copy(z, padded, capped);
      const Span span = targets.span(row, 0, cols, z, nullptr);
      zero(fields, width);
      state = {kLowest, z[span.label], targets.label_weight(row)};
      losses[row] = loss.with_gradient(state, span, scale, room);
      store_gradient(batch, row, 0, cols, capped, z, kLongSpan);
      if (links > 0) static_cast<const Canonical&>(loss).add_link_gradient(state, scale, sums);
    }
    for (Index i = 0; i < links; ++i) link_sums[part * links + i] = sums[i];
  });
  batch.clear_ignored(call.d_input);

  for (Index i = 0; i < links; ++i) {
    double total = 0;
    for (int part = 0; part < parts; ++part) total += link_sums[part * links + i];
    reals(call.d_link)[i] = total;
  }
}

}  // namespace lf::LF_TARGET
