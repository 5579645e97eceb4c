// The softmax loss through the net, with all its gradients, in one pass over the logits.
//
// While whole rows and the net fit the second-level cache, a few rows at a time can go from x to dx
// without leaving it. That takes six products and one exp, against the pipeline's seven and two.
// It takes plain labels, a mean or a sum, and no z_loss, and the upstream gradient is 1.
// Each thread works alone on its own rows, and the parameters' gradients are added at the end.
#pragma once

#include "simd/net_rows.h"
#include "simd/small_net.h"
#include "simd/softmax.h"
#include "simd/targets.h"

namespace lf::LF_TARGET {

class NetOnePass {
 public:
  static constexpr int kRows = 16;  // a step; they fill the widest vector in the small net

  // The stride of a whole row: an odd number of cache lines, so that a column fills every set.
  static Index pitch_of(const Call& call) {
    constexpr Index kLine = 64 / sizeof(Real);
    return round_up(call.input.cols, 2 * kLine) + kLine;
  }

  // `sums` is room for the gradient of [W; L], and one more row.
  NetOnePass(const Batch& batch, const Targets& targets, Real* sums)
      : batch_(batch),
        call_(batch.call),
        targets_(targets),
        shape_(call_),
        loss_(call_),
        units_(shape_.padded_units),
        gram_rows_(saved_layout(call_).gram_rows),
        cols_(call_.input.cols),
        padded_(round_up(cols_, kLanes)),
        pitch_(pitch_of(call_)),
        sums_(sums),
        db_(sums + gram_rows_ * pitch_),
        memory_((gram_rows_ + 2 + 3 * kRows) * pitch_, Fill::kNothing),
        w_(memory_),
        b_(w_ + gram_rows_ * pitch_),
        line_(b_ + pitch_),
        z_(line_ + pitch_),
        x_(z_ + kRows * pitch_),
        aside_(x_ + kRows * pitch_),
        gram_(gram_rows_ * units_),
        small_(4 * kRows * units_) {}

  void run(Range rows, Real* losses, const Matrix& d_scalars) {
    pack();
    const Effective net(call_, gram_);
    linear_term(net.kappa, shape_.blocks, w_ + units_ * pitch_, pitch_, padded_, b_);
    zero(sums_, (gram_rows_ + 1) * pitch_);
    SmallNet small(net);
    SmallNetSums effective(shape_.units);
    for (row_ = rows.begin; row_ < rows.end; row_ += kRows) {
      rows_ = least(kRows, rows.end - row_);
      step(net, small, effective, losses);
    }
    finish(net, effective.totals(), d_scalars);
  }

 private:
  void pack() {
    for (int e = 0; e < gram_rows_; ++e) {
      Real* const to = w_ + e * pitch_;
      const int source = shape_.source_row(e);
      if (source < 0) {
        zero(to, padded_);
        continue;
      }
      load_span(call_.rows, source, 0, cols_, 0, to);
      if (e < units_ && !call_.plus) centre(to);
    }
    add_gram(shape_, w_, padded_, gram_, {}, pitch_);
  }

  void centre(Real* row) const {
    double sum[1];
    accumulate(padded_, sum, [row](Index i, Vec* total) { total[0] += load(row + i); });
    const Real mean = sum[0] / cols_;
    for (Index i = 0; i < padded_; i += kLanes) store(row + i, load(row + i) - mean);
    fill_padding(row, cols_, 0);
  }

  // out += tile · Wᵀ, a block of classes at a time so that W's block stays in a near cache.
  // Meanwhile it prefetches the rows of `tensor` from live row `row`.
  void project(const Real* tile, Real* out, const Matrix& tensor, Index row) const {
    const Index source = batch_.source(least(row, batch_.live - 1));
    zero(out, kRows * units_);
    for (Index col = 0; col < padded_; col += kBlock) {
      add_dots(tile + col, rows_, w_ + col, units_, least(kBlock, padded_ - col), out,
               Upcoming::at(tensor, source, col), 0, pitch_);
    }
  }

  // Row r's logits with their masks, which stay in `line_` until the next call.
  const Real* unclean(int r) const {
    load_span(call_.input, batch_.source(row_ + r), 0, cols_, 0, line_);
    return line_;
  }

  void step(const Effective& net, SmallNet& small, SmallNetSums& effective, Real* losses) {
    const Index pitch = pitch_;
    Real *const z = z_, *const x = x_;
    Real *const u = small_, *const c = u + kRows * units_, *const du = c + kRows * units_;
    for (int r = 0; r < rows_; ++r) {
      masked_[r] = load_logits(batch_, row_ + r, 0, cols_, 0, x + r * pitch, 0);
      if (masked_[r]) clear_masks(x + r * pitch, padded_, x + r * pitch);
    }
    for (int r = rows_; r < kRows; ++r) zero(x + r * pitch, padded_);

    project(x, u, call_.d_input, row_);
    zero(c, kRows * units_);
    small.forward(u, rows_, c);
    combine(
        {c, units_, 1, shape_.units}, round_up(rows_, kTile), w_, padded_,
        [=, b = b_, alpha = net.alpha](Index r, Index i, Vec sum) {
          store(z + r * pitch + i, alpha * load(x + r * pitch + i) + (sum + load(b + i)));
        },
        pitch);

    // From here z holds dz / factor.
    Real factors[kRows] = {};
    for (int r = 0; r < rows_; ++r) losses[row_ + r] = squash(r, z + r * pitch, factors[r]);
    for (int r = rows_; r < kRows; ++r) zero(z + r * pitch, padded_);

    project(z, du, call_.input, row_ + kRows);
    for (int r = 0; r < rows_; ++r) {
      for (Index i = r * units_; i < (r + 1) * units_; ++i) du[i] *= factors[r], c[i] *= factors[r];
    }
    effective.backward(small, u, rows_, du, true);

    add_product({c, 1, units_, 2 * kRows}, units_, z, padded_, sums_, pitch);
    Vec inner = {};
    for (Index i = 0, padded = padded_; i < padded; i += kLanes) {
      Vec column[2] = {}, products[2] = {};
      LF_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec dz = factors[r] * load(z + r * pitch + i);
        column[r % 2] += dz;
        products[r % 2] += dz * load(x + r * pitch + i);
      }
      store(db_ + i, load(db_ + i) + (column[0] + column[1]));
      inner += products[0] + products[1];
    }
    d_alpha_ += sum_lanes(inner);

    for (Real& factor : factors) factor *= net.alpha;
    combine(
        {du, units_, 1, shape_.units}, round_up(rows_, kTile), w_, padded_,
        [=, &factors](Index r, Index i, Vec sum) {
          store(z + r * pitch + i, factors[r] * load(z + r * pitch + i) + sum);
        },
        pitch);
    for (int r = 0; r < rows_; ++r) {
      if (masked_[r]) put_masks_back(unclean(r), padded_, aside_ + r * pitch, z + r * pitch);
      store_gradient(batch_, row_ + r, 0, cols_, x + r * pitch, z + r * pitch, 0);
    }
  }

  // Returns the row's loss, and leaves dz as factor · z.
  Real squash(int r, Real* z, Real& factor) const {
    if (masked_[r]) pass_masks(unclean(r), padded_, z);
    fill_padding(z, cols_, -kInf);
    const Index label = targets_.span(row_ + r, 0, cols_, z, nullptr).label;
    Softmax::State state = {};
    state.top = largest(z, padded_, call_.plus ? 0 : kLowest);
    state.own = label < 0 ? 0 : z[label];
    state.mass = targets_.label_weight(row_ + r);
    if (call_.plus) state.sum = exp(-state.top);
    Softmax::exponentiate(state, z, padded_, state.top);
    const Real loss = loss_.finish(state, nullptr);
    factor = state.factor / Real(targets_.divisor);
    if (label >= 0) z[label] -= state.sum;
    if (masked_[r]) set_masks_aside(line_, padded_, factor, z, aside_ + r * pitch_);
    return loss;
  }

  // Turns the sums into the gradient of the raw rows, and writes that of the scalars.
  void finish(const Effective& net, const EffectiveArrays<double>& d, const Matrix& d_scalars) {
    const Buffer<Real> symmetric(gram_rows_ * gram_rows_);
    net.gram_gradient(d, gram_rows_, symmetric);
    add_gram_share(symmetric, gram_rows_, w_, padded_, sums_, pitch_);
    for (int i = 0; i < shape_.units && !call_.plus; ++i) centre(sums_ + i * pitch_);
    Real d_kappa[Effective::kMaxBlocks];
    for (int b = 0; b < shape_.blocks; ++b) {
      const Real* linear = w_ + (units_ + b) * pitch_;
      Real* sums = sums_ + (units_ + b) * pitch_;
      double total[1];
      accumulate(padded_, total, [&](Index i, Vec* sum) {
        sum[0] += load(linear + i) * load(db_ + i);
        store(sums + i, load(sums + i) + net.kappa[b] * load(db_ + i));
      });
      d_kappa[b] = total[0];
    }
    net.scalar_gradient(d, d_alpha_, d_kappa, d_scalars);
  }

  const Batch& batch_;
  const Call& call_;
  const Targets& targets_;
  const NetShape shape_;
  const Softmax loss_;
  const Index units_, gram_rows_, cols_, padded_, pitch_;
  Real *const sums_, *const db_;
  Buffer<Real> memory_;
  Real *const w_, *const b_, *const line_, *const z_, *const x_, *const aside_;
  Buffer<Real> gram_, small_;
  Index row_ = 0;
  int rows_ = 0;
  bool masked_[kRows] = {};
  double d_alpha_ = 0;
};

inline void run_net_one_pass(const Batch& batch, const Targets& targets, Real* losses) {
  const Call& call = batch.call;
  const NetShape shape(call);
  const Index pitch = NetOnePass::pitch_of(call), gram_rows = saved_layout(call).gram_rows;
  const Index scalars = call.scalars.rows * call.scalars.cols;
  const Index size = (gram_rows + 1) * pitch + round_up(scalars, kLanes);
  const int parts = least(batch.tasks(), batch.live / (NetOnePass::kRows + 1) + 1);
  const Buffer<Real> sums(parts * size, Fill::kNothing);
  const auto scalars_of = [&](int part) { return sums + part * size + (gram_rows + 1) * pitch; };

  parallel(parts, call.threads, [&](int part) {
    Matrix d_scalars = call.d_scalars;
    d_scalars.data = scalars_of(part);
    NetOnePass(batch, targets, sums + part * size)
        .run(piece(batch.live, kTile, part, parts), losses, d_scalars);
  });
  batch.clear_ignored(call.d_input);

  for (Index i = 0; i < scalars; ++i) {
    Real total = 0;
    for (int part = 0; part < parts; ++part) total += scalars_of(part)[i];
    reals(call.d_scalars)[i] = total;
  }
  const Index cols = call.input.cols;
  const int pieces = batch.pieces(parts * gram_rows * cols / 8);
  parallel(pieces, call.threads, [&](int index) {
    const Buffer<Real> line(pitch, Fill::kNothing);
    const Range range = piece(gram_rows, 1, index, pieces);
    for (Index e = range.begin; e < range.end; ++e) {
      if (shape.source_row(e) < 0) continue;
      for (Index i = 0; i < cols; i += kLanes) {
        Vec total = {};
        for (int part = 0; part < parts; ++part) total += load(sums + part * size + e * pitch + i);
        store(line + i, total);
      }
      store_span(call.d_rows, shape.source_row(e), 0, cols, line);
    }
  });
}

}  // namespace lf::LF_TARGET
