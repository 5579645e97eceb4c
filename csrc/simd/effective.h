// The net's raw scalars (see legendretron_fast/_core/net_layout.py) as the numbers that a row needs, and
// the chain rule back.
//
// With u = W x for the raw, centred rows W of all blocks, and L the raw rows of ℓ, unit i has
//
//     t_i = scale_i u_i + bias_i + Σ link[i][k] δ_k + Σ link[i][k] sp(t_k)
//                                  (earlier blocks)   (the layer below: P)
//     δ_i = σ(t_i) (omega_i + Σ link[k][i] δ_k)       (the layer above)
//     z   = alpha x + Σ_b kappa_b L_b + Σ_i out_i δ_i W_i
//
// Each of these is a product of positive factors (a, gain, s) and at most one Gram entry, so the
// derivative in a factor's logarithm is the sum of value · gradient over the products it is in.
#pragma once

#include "runtime.h"
#include "simd/convert.h"

namespace lf::LF_TARGET {

// The effective parameters, or their gradients, in one array.
template <class T>
struct EffectiveArrays {
  static constexpr Index size(Index units) { return units * (4 + units); }

  EffectiveArrays(T* data, Index units)
      : scale(data),
        bias(scale + units),
        out(bias + units),
        omega(out + units),
        link(omega + units) {}

  T *scale, *bias, *out, *omega, *link;
};

struct NetShape {
  explicit NetShape(const Call& call)
      : blocks(call.blocks),
        width(call.width),
        depth(call.depth),
        per_block(width * depth),
        units(blocks * per_block),
        padded_units(saved_layout(call).units) {}

  int block_of(int unit) const { return unit / per_block; }
  // The unit's place among its block's linked units, or −1.
  int linked(int unit) const {
    const int layer = unit % per_block / width, place = unit % width;
    return layer > 0 && place < width / 2 ? (layer - 1) * (width / 2) + place : -1;
  }
  int layer_below(int unit) const { return (unit / width - 1) * width; }  // its first unit
  bool is_last_layer(int unit) const { return unit % per_block >= per_block - width; }
  // Rows of the `rows` tensor.
  int unit_row(int unit) const { return unit + block_of(unit); }
  int linear_row(int block) const { return (block + 1) * (per_block + 1) - 1; }

  // The one behind row e of the padded [W; L], or −1.
  int source_row(int e) const {
    if (e < padded_units) return e < units ? unit_row(e) : -1;
    return e - padded_units < blocks ? linear_row(e - padded_units) : -1;
  }

  int blocks, width, depth, per_block, units, padded_units;
};

class Effective {
 public:
  // gram[e][i] is ⟨W_e, W_i⟩, followed from row `padded_units` by ⟨L_b, W_i⟩.
  Effective(const Call& call, const Real* gram)
      : shape(call),
        storage_(EffectiveArrays<Real>::size(shape.units)),
        values(storage_, shape.units),
        scalars_(call.scalars),
        gram_(gram),
        learn_scale_(call.learn_scale),
        carry_((shape.blocks + 1) * (shape.blocks + 1)) {
    const int blocks = shape.blocks, units = shape.units, width = shape.width;
    for (int j = 0; j < blocks; ++j) {
      const Raw raw = raw_of(scalars_, j);
      const double a = learn_scale_ ? softplus(*raw.quadratic) : 1;
      gain_[j] = softplus(*raw.gain) * scale_of(*raw.out_log_scale);
      carry(j - 1, j) = 1;
      for (int b = -1; b < j; ++b) carry(b, j + 1) = carry(b, j) * a;
    }
    carry(blocks - 1, blocks) = 1;
    alpha = carry(-1, blocks);
    for (int b = 0; b < blocks; ++b) kappa[b] = carry(b, blocks) * gain_[b];

    for (int i = 0; i < units; ++i) {
      const int j = shape.block_of(i), linked = shape.linked(i);
      const Raw raw = raw_of(scalars_, j);
      const double s = s_[i] = linked < 0 ? 1 : scale_of(raw.log_scale[linked]);
      double bias = raw.bias[i % shape.per_block];
      if (linked >= 0) {
        bias += double(raw.link_bias[linked]) / width + raw.shift[linked];
        for (int k = 0; k < width; ++k) {
          const double weight = softplus(raw.link_weight[linked * width + k]);
          values.link[i * units + shape.layer_below(i) + k] = s * weight / width;
        }
      }
      for (int b = 0; b < j; ++b) {
        bias += carry(b, j) * gain_[b] * gram_[entry(shape.padded_units + b, i)];
        for (int k = b * shape.per_block; k < (b + 1) * shape.per_block; ++k) {
          values.link[i * units + k] = s * carry(b, j) * s_[k] * gram_[entry(k, i)];
        }
      }
      values.scale[i] = s * carry(-1, j);
      values.bias[i] = s * bias;
      values.out[i] = s * carry(j, blocks);
      if (shape.is_last_layer(i)) {
        values.omega[i] = gain_[j] * softplus(raw.out_weight[i % width]) / width;
      }
    }
  }

  // The symmetric matrix S, gram_rows square, for which the Gram matrix adds S · [W; L] to the
  // gradient of [W; L].
  void gram_gradient(const EffectiveArrays<double>& d, Index gram_rows, Real* symmetric) const {
    const auto set = [&](Index e, Index i, double value) {
      symmetric[e * gram_rows + i] = symmetric[i * gram_rows + e] = value;
    };
    for (int i = shape.per_block; i < shape.units; ++i) {
      for (int b = 0, j = shape.block_of(i); b < j; ++b) {
        const double factor = s_[i] * carry(b, j);
        set(shape.padded_units + b, i, d.bias[i] * factor * gain_[b]);
        for (int k = b * shape.per_block; k < (b + 1) * shape.per_block; ++k) {
          set(k, i, d.link[i * shape.units + k] * factor * s_[k]);
        }
      }
    }
  }

  void scalar_gradient(const EffectiveArrays<double>& d, Real d_alpha, const Real* d_kappa,
                       const Matrix& d_scalars) const {
    const int blocks = shape.blocks, units = shape.units, width = shape.width;
    double log_a[kMaxBlocks] = {}, log_gain[kMaxBlocks] = {}, log_s[kMaxUnits] = {};
    const auto carried = [&](int b, int j, double product) {
      for (int k = b + 1; k < j; ++k) log_a[k] += product;
    };
    carried(-1, blocks, double(d_alpha) * alpha);
    for (int b = 0; b < blocks; ++b) {
      carried(b, blocks, double(d_kappa[b]) * kappa[b]);
      log_gain[b] += double(d_kappa[b]) * kappa[b];
    }
    for (int i = 0; i < units; ++i) {
      const int j = shape.block_of(i), linked = shape.linked(i);
      const Raw raw = raw_of(scalars_, j), out = raw_of(d_scalars, j);
      const double by_scale = d.scale[i] * values.scale[i], by_out = d.out[i] * values.out[i];
      carried(-1, j, by_scale);
      carried(j, blocks, by_out);
      log_s[i] += by_scale + by_out + d.bias[i] * values.bias[i];
      const double d_bias = out.bias[i % shape.per_block] = d.bias[i] * s_[i];
      for (int b = 0; b < j; ++b) {
        double product = d_bias * carry(b, j) * gain_[b] * gram_[entry(shape.padded_units + b, i)];
        log_gain[b] += product;
        for (int k = b * shape.per_block; k < (b + 1) * shape.per_block; ++k) {
          const double by_link = d.link[i * units + k] * values.link[i * units + k];
          log_s[i] += by_link;
          log_s[k] += by_link;
          product += by_link;
        }
        carried(b, j, product);
      }
      if (linked >= 0) {
        out.link_bias[linked] = d_bias / width;
        out.shift[linked] = d_bias;
        for (int k = 0; k < width; ++k) {
          const int at = i * units + shape.layer_below(i) + k, place = linked * width + k;
          log_s[i] += d.link[at] * values.link[at];
          out.link_weight[place] = d.link[at] * s_[i] * sigmoid(raw.link_weight[place]) / width;
        }
      }
      if (shape.is_last_layer(i)) {
        const int k = i % width;
        log_gain[j] += d.omega[i] * values.omega[i];
        out.out_weight[k] = d.omega[i] * gain_[j] * sigmoid(raw.out_weight[k]) / width;
      }
    }
    for (int i = 0; i < units; ++i) {
      if (const int linked = shape.linked(i); linked >= 0) {
        const int j = shape.block_of(i);
        const double slope = log_scale_slope(raw_of(scalars_, j).log_scale[linked]);
        raw_of(d_scalars, j).log_scale[linked] = log_s[i] * slope;
      }
    }
    for (int j = 0; j < blocks; ++j) {
      const Raw raw = raw_of(scalars_, j), out = raw_of(d_scalars, j);
      *out.quadratic = learn_scale_ ? log_a[j] * log_softplus_slope(*raw.quadratic) : 0;
      *out.gain = log_gain[j] * log_softplus_slope(*raw.gain);
      *out.out_log_scale = log_gain[j] * log_scale_slope(*raw.out_log_scale);
    }
  }

  static constexpr int kMaxBlocks = kMaxUnits / 2;
  const NetShape shape;

 private:
  Buffer<Real> storage_;

 public:
  const EffectiveArrays<Real> values;
  Real alpha, kappa[kMaxBlocks];

 private:
  static constexpr double kScaleFloor = 1e-3;

  struct Raw {
    Real *quadratic, *gain, *out_log_scale, *out_weight, *bias, *link_bias, *shift, *log_scale,
        *link_weight;
  };

  Raw raw_of(const Matrix& scalars, int block) const {
    const int linked = (shape.depth - 1) * (shape.width / 2);
    Real* p = reals(scalars) + block * scalars.stride;
    Real *bias = p + 3 + shape.width, *rest = bias + shape.per_block;
    return {
        p, p + 1, p + 2, p + 3, bias, rest, rest + linked, rest + 2 * linked, rest + 3 * linked};
  }

  static double softplus(double t) { return t > 40 ? t : __builtin_log1p(__builtin_exp(t)); }
  static double sigmoid(double t) { return 1 / (1 + __builtin_exp(-t)); }
  static double scale_of(double raw) { return __builtin_exp(raw) + kScaleFloor; }
  static double log_softplus_slope(double t) { return t < -40 ? 1 : sigmoid(t) / softplus(t); }
  static double log_scale_slope(double raw) { return 1 / (1 + kScaleFloor * __builtin_exp(-raw)); }

  Index entry(Index row, Index unit) const { return row * shape.padded_units + unit; }
  // The product of the a's of the blocks strictly between b and j.
  double& carry(int b, int j) const { return carry_[(b + 1) * (shape.blocks + 1) + j]; }

  const Matrix& scalars_;
  const Real* gram_;
  bool learn_scale_;
  Buffer<double> carry_;
  double gain_[kMaxBlocks], s_[kMaxUnits];
};

}  // namespace lf::LF_TARGET
