// The per-row part of the net, c = small(u), and its reverse. A vector holds one unit of kLanes
// rows. The equations are in effective.h.
#pragma once

#include "simd/effective.h"
#include "simd/math.h"

namespace lf::LF_TARGET {

class SmallNet {
 public:
  explicit SmallNet(const Effective& net)
      : shape_(net.shape), p_(net.values), unit_(shape_.units, Fill::kNothing) {}

  // `u` and `c` are [rows][stride()].
  void forward(const Real* u, Index rows, Real* c) {
    for (Index row = 0; row < rows; row += kLanes) {
      const Index count = least(kLanes, rows - row);
      evaluate(u + row * stride(), count);
      for (int i = 0; i < shape_.units; ++i) {
        scatter(p_.out[i] * unit_[i].delta, count, c + row * stride() + i);
      }
    }
  }

  Index stride() const { return shape_.padded_units; }

  // For rows ≤ kLanes: turns `dc` into du in place, and adds each lane's gradients to `d`.
  // `fresh` says that these are the rows that `forward` saw last.
  void backward(const Real* u, Index rows, Real* dc, const EffectiveArrays<Vec>& d, bool fresh) {
    if (!fresh) evaluate(u, rows);
    for (int i = 0; i < shape_.units; ++i) {
      const Vec upstream = gather(dc + i, rows);
      d.out[i] += upstream * unit_[i].delta;
      unit_[i].d_delta = upstream * p_.out[i];
    }
    for (int first = shape_.units - shape_.per_block; first >= 0; first -= shape_.per_block) {
      reverse_block(first, d);
    }
    for (int i = 0; i < shape_.units; ++i) scatter(p_.scale[i] * unit_[i].d_t, rows, dc + i);
  }

 private:
  struct Unit {
    Vec u;
    Activation of_t;
    Vec above, delta;  // δ = σ(t) · above
    Vec d_above, d_delta, d_t;
  };

  Vec gather(const Real* column, Index rows) const {
    Real lanes[kLanes] = {};
    for (Index row = 0; row < rows; ++row) lanes[row] = column[row * shape_.padded_units];
    return load(lanes);
  }

  void scatter(Vec v, Index rows, Real* column) const {
    Real lanes[kLanes];
    store(lanes, v);
    for (Index row = 0; row < rows; ++row) column[row * shape_.padded_units] = lanes[row];
  }

  // Calls body(i, k, position in `link`) for each entry of P from the layer that starts at `layer`
  // to the one below.
  template <class Body>
  LF_INLINE void each_link(int layer, const Body& body) const {
    for (int i = layer; i < layer + shape_.width / 2; ++i) {
      for (int k = layer - shape_.width; k < layer; ++k) {
        body(unit_[i], unit_[k], i * shape_.units + k);
      }
    }
  }

  void evaluate(const Real* u, Index rows) {
    const int width = shape_.width;
    for (int i = 0; i < shape_.units; ++i) unit_[i].u = gather(u + i, rows);
    for (int first = 0; first < shape_.units; first += shape_.per_block) {
      const int end = first + shape_.per_block;
      for (int layer = first; layer < end; layer += width) {
        for (int i = layer; i < layer + width; ++i) {
          const Real* link = p_.link + i * shape_.units;
          Vec t = p_.scale[i] * unit_[i].u + p_.bias[i];
          for (int k = 0; k < first; ++k) t += link[k] * unit_[k].delta;
          if (layer > first && i - layer < width / 2) {
            for (int k = layer - width; k < layer; ++k) t += link[k] * unit_[k].of_t.softplus;
          }
          unit_[i].of_t = activate(t);
          unit_[i].above = splat(p_.omega[i]);
        }
      }
      for (int layer = end - width; layer >= first; layer -= width) {
        for (int i = layer; i < layer + width; ++i) {
          unit_[i].delta = unit_[i].of_t.sigmoid * unit_[i].above;
        }
        if (layer == first) break;
        each_link(layer, [&](Unit& i, Unit& k, int at) { k.above += p_.link[at] * i.delta; });
      }
    }
  }

  void reverse_block(int first, const EffectiveArrays<Vec>& d) {
    const int width = shape_.width, end = first + shape_.per_block;
    // δ was formed downwards, so its reverse runs upwards.
    for (int layer = first; layer < end; layer += width) {
      if (layer > first) {
        each_link(layer, [&](Unit& i, Unit& k, int at) {
          i.d_delta += p_.link[at] * k.d_above;
          d.link[at] += i.delta * k.d_above;
        });
      }
      for (int i = layer; i < layer + width; ++i) {
        Unit& unit = unit_[i];
        unit.d_above = unit.d_delta * unit.of_t.sigmoid;
        unit.d_t = unit.d_delta * unit.above * unit.of_t.slope;
        d.omega[i] += unit.d_above;
      }
    }
    for (int layer = end - width; layer > first; layer -= width) {
      each_link(layer, [&](Unit& i, Unit& k, int at) {
        k.d_t += p_.link[at] * i.d_t * k.of_t.sigmoid;
        d.link[at] += i.d_t * k.of_t.softplus;
      });
    }
    for (int i = first; i < end; ++i) {
      const Vec d_t = unit_[i].d_t;
      d.bias[i] += d_t;
      d.scale[i] += d_t * unit_[i].u;
      for (int k = 0; k < first; ++k) {
        unit_[k].d_delta += p_.link[i * shape_.units + k] * d_t;
        d.link[i * shape_.units + k] += d_t * unit_[k].delta;
      }
    }
  }

  const NetShape shape_;
  const EffectiveArrays<Real> p_;
  Buffer<Unit> unit_;
};

// The effective parameters' gradients, summed over rows: lane by lane in Real for as long as that
// loses nothing, and then in double.
class SmallNetSums {
 public:
  explicit SmallNetSums(int units)
      : units_(units),
        size_(round_up(EffectiveArrays<Vec>::size(units), kLanes)),
        lanes_(size_),
        totals_(size_) {}

  // Turns `dc` into du in place. `just_run` says that `small.forward` has just seen these rows.
  void backward(SmallNet& small, const Real* u, Index rows, Real* dc, bool just_run = false) {
    for (Index row = 0; row < rows; row += kLanes) {
      const Index at = row * small.stride();
      small.backward(u + at, least(kLanes, rows - row), dc + at, {lanes_, units_},
                     just_run && rows <= kLanes);
      if (++count_ % 256 == 0) flush();
    }
  }

  EffectiveArrays<double> totals() {
    flush();
    return {totals_, units_};
  }

 private:
  void flush() {
    for (Index i = 0; i < size_; i += kLanes) {
      const Vec total = sum_each(lanes_ + i);
      for (int k = 0; k < kLanes; ++k) totals_[i + k] += total[k], lanes_[i + k] = Vec{};
    }
  }

  const Index units_, size_;
  Buffer<Vec> lanes_;
  Buffer<double> totals_;
  Index count_ = 0;
};

}  // namespace lf::LF_TARGET
