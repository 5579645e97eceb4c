// The row pipeline: feeds spans of z to a RowLoss, straight from the logits or through the net.
//
// Each pass runs on the batch's grid. Where the classes are split among threads or shards, every
// part keeps a state of its own, and the parts are merged in a fixed order.
#pragma once

#include "simd/named.h"
#include "simd/net_backward.h"
#include "simd/softmax.h"
#include "simd/targets.h"

namespace lf::LF_TARGET {

class Pipeline {
 public:
  // `net` is null, or has its c in `saved`. States live in `states`, [live][layout.state].
  Pipeline(const Batch& batch, const Saved& saved, const Effective* net, const RowLoss& loss,
           const Targets& targets, Real* states)
      : batch_(batch),
        call_(batch.call),
        saved_(saved),
        net_(net),
        loss_(loss),
        targets_(targets),
        named_(call_),
        states_(states),
        width_(saved.layout.state),
        units_(saved.layout.units),
        has_fixed_class_(call_.plus && call_.shard.rank == call_.shard.world - 1),
        // Softmax's dz is one multiple of exp(z − top), less the label. So the scan can find W · dz
        // as attention does, and the backward pass needs no sweep for it.
        attends_(net && call_.differentiable && call_.loss == Loss::kSoftmax && !targets.spread),
        parts_(call_.grad ? 0 : batch.splits * batch.live * width_, Fill::kNothing),
        attention_(attends_ && !call_.grad ? batch.splits * batch.live * units_ : 0) {}

  RowState& state(Index row) const { return at(states_, row); }

  void scan() {
    batch_.each_task([&](const Task& task) {
      Real* const part = parts_ + task.split * batch_.live * width_;
      zero(part + task.rows.begin * width_, (task.rows.end - task.rows.begin) * width_);
      for (Index row = task.rows.begin; row < task.rows.end; ++row) at(part, row).top = kLowest;
      if (attends_) return scan_and_attend(task, part);
      each_span(task, [&](Index row, Index, Index, const Span& span, Real*) {
        scan_span(at(part, row), span);
      });
    });
    batch_.each_row(20 * batch_.splits, [&](Index row) {
      copy(parts_ + row * width_, width_, states_ + row * width_);
      for (int split = 1; split < batch_.splits; ++split) {
        merge(state(row), at(parts_, split * batch_.live + row));
      }
      with_fixed_class(row, [&](const Span& span) { scan_span(state(row), span); });
    });
    if (call_.shard.all_reduce) merge_shards();
    batch_.each_row(call_.link ? 150 : 1, [&](Index row) { loss_.solve(state(row)); });
  }

  // Writes each live row's loss.
  void finish(Real* losses) {
    const Index count = targets_.spread ? loss_.rescan_sums : 0;
    const Buffer<Real> sums(batch_.splits * batch_.live * count);
    if (count > 0) {
      batch_.each_task([&](const Task& task) {
        each_span(task, [&](Index row, Index, Index, const Span& span, Real*) {
          loss_.rescan(state(row), span, sums + (task.split * batch_.live + row) * count);
        });
      });
      batch_.add_up(sums, count);
    }
    batch_.each_row(call_.link || call_.named ? 60 : 30, [&](Index row) {
      if (!targets_.spread) state(row).mass = targets_.label_weight(row);
      const Real* const own = count > 0 ? sums + row * count : nullptr;
      losses[row] = loss_.finish(state(row), own, batch_.source(row));
      if (attends_) finish_pull(row);
    });
  }

  void write_squash() const {
    batch_.each_task([&](const Task& task) {
      each_span(task, [&](Index row, Index col, Index n, const Span& span, Real* out) {
        loss_.squash(state(row), span, out);
        store_span(call_.result, row, col, n, out, n);
      });
    });
  }

  void backward() const {
    batch_.clear_ignored(call_.d_input);
    if (call_.d_target) write_target_gradient();
    if (net_) {
      if (call_.d_input || call_.d_rows || call_.d_scalars) backward_through_net();
    } else if (call_.d_input) {
      batch_.each_task([&](const Task& task) {
        each_span(task, [&](Index row, Index col, Index n, const Span& span, Real* out) {
          const Real scale = targets_.scale(row);
          loss_.gradient(state(row), span, scale, out);
          named_.add_gradient(state(row), span, scale, out);
          store_gradient(batch_, row, col, n, span.z, out, n);
        });
      });
    }
  }

 private:
  RowState& at(Real* states, Index row) const {
    return *reinterpret_cast<RowState*>(states + row * width_);
  }

  // Calls body(row, col, n, span, room for a span) over the task's rectangle.
  template <class Body>
  void each_span(const Task& task, const Body& body) const {
    const Index cols = task.cols.end - task.cols.begin;
    const Index most = net_ ? kBlock : loss_.whole_rows ? cols : least(cols, kLongSpan);
    const Index room = round_up(most, kLanes);
    const Buffer<Real> memory(3 * room, Fill::kNothing);
    Real *const z = memory, *const out = z + room, *const mass = out + room;
    if (net_) {
      Tiles t(batch_, saved_, task, 1);
      return t.each(
          net_, [] {},
          [&] {
            t.expand(*net_);
            for (int r = 0; r < t.rows; ++r) body(t.row + r, t.col, t.n, span_of(t, r, mass), out);
          });
    }
    for (Index row = task.rows.begin; row < task.rows.end; ++row) {
      for (Index col = task.cols.begin; col < task.cols.end; col += most) {
        const Index n = least(most, task.cols.end - col);
        load_logits(batch_, row, col, n, -kInf, z, kLongSpan);
        body(row, col, n, targets_.span(row, col, n, z, mass), out);
      }
    }
  }

  Span span_of(const Tiles& t, int r, Real* mass) const {
    return targets_.span(t.row + r, t.col, t.n, t.z + r * kPitch, mass);
  }

  // Calls body(span) for the last class of softmax+, whose z is 0.
  template <class Body>
  void with_fixed_class(Index row, const Body& body) const {
    if (!has_fixed_class_) return;
    Real z[kLanes], mass[kLanes];
    store(z, keep_first(Vec{}, 1, -kInf));
    body(targets_.span(row, call_.input.cols, 1, z, mass));
  }

  void scan_span(RowState& part, const Span& span) const {
    if (span.label >= 0) part.own = span.z[span.label];
    named_.gather(span, part);
    loss_.scan(part, span);
  }

  void merge(RowState& state, const RowState& part) const {
    state.own += part.own;
    named_.merge(state, part);
    loss_.merge(state, part);
  }

  // A sum in which each rank fills only its own slot gathers the states.
  void merge_shards() const {
    const Index size = batch_.live * width_;
    const Buffer<Real> all(call_.shard.world * size);
    copy(states_, size, all + call_.shard.rank * size);
    batch_.all_reduce(all, call_.shard.world * size);
    copy(all, size, states_);
    batch_.each_row(20 * call_.shard.world, [&](Index row) {
      for (int rank = 1; rank < call_.shard.world; ++rank) {
        merge(state(row), at(all, rank * batch_.live + row));
      }
    });
  }

  // Sums exp(z − top) · W into `attention_`, and leaves the label's column of W in the pull.
  void scan_and_attend(const Task& task, Real* part) const {
    Tiles t(batch_, saved_, task, 2);
    Real* const attention = attention_ + task.split * batch_.live * units_;
    t.each(
        net_, [] {},
        [&] {
          t.expand(*net_);
          // The maxima first, so that their latencies overlap.
          Real tops[kTileRows];
          for (int r = 0; r < t.rows; ++r) {
            const Index row = t.row + r;
            const Span span = span_of(t, r, nullptr);
            tops[r] = largest(span.z, span.padded, at(part, row).top);
            if (span.label < 0) continue;
            at(part, row).own = span.z[span.label];
            if (t.is_mask(r, span.label)) continue;
            for (Index i = 0; i < units_; ++i) {
              saved_.pull[row * units_ + i] = t.w[i * kPitch + span.label];
            }
          }
          for (int r = 0; r < t.rows; ++r) {
            RowState& s = at(part, t.row + r);
            const Real shrink = Softmax::exponentiate(s, t.z + r * kPitch, t.padded, tops[r]);
            Quad* sums = reinterpret_cast<Quad*>(attention + (t.row + r) * units_);
            for (Index i = 0; i < units_ / 4; ++i) sums[i] *= shrink;
          }
          t.clear_masked();
          add_dots(t.z, t.rows, t.w, units_, t.padded, attention + t.row * units_, t.ahead);
        });
  }

  void finish_pull(Index row) const {
    Real* const pull = saved_.pull + row * units_;
    const Real mass = state(row).mass;
    for (Index i = 0; i < units_; ++i) pull[i] *= -mass;
    for (Index part = row; part < batch_.splits * batch_.live; part += batch_.live) {
      const Real factor = Softmax::factor_at(state(row), at(parts_, part).top);
      // A wholly masked row has an infinite factor, and nothing for the net.
      const Real* const sums = attention_ + part * units_;
      for (Index i = 0; i < units_; ++i) pull[i] += sums[i] == 0 ? 0 : factor * sums[i];
    }
  }

  void backward_through_net() const {
    const Buffer<Real> scales(batch_.live, Fill::kNothing);
    const Buffer<Real> pull((attends_ ? 1 : batch_.splits) * batch_.live * units_,
                            attends_ ? Fill::kNothing : Fill::kZeros);
    batch_.each_row(5, [&](Index row) {
      const Real scale = scales[row] = targets_.scale(row);
      if (!attends_) return;
      for (Index i = row * units_; i < (row + 1) * units_; ++i) pull[i] = scale * saved_.pull[i];
    });
    const auto upstream = [&](Tiles& t) {
      Real mass[kBlock];
      t.expand(*net_);
      for (int r = 0; r < t.rows; ++r) {
        const Span span = span_of(t, r, mass);
        loss_.gradient(state(t.row + r), span, scales[t.row + r], span.z);
      }
    };
    // dz waits in the place of dx, where that holds it exactly, and is not formed twice.
    const Matrix& dx = call_.d_input;
    const bool keeps = !attends_ && dx && dx.dtype == kRealDtype && dx.data != call_.input.data;
    if (attends_) {
      batch_.all_reduce(pull, batch_.live * units_);
    } else {
      find_pull(batch_, saved_, *net_, upstream, pull, keeps ? call_.d_input : Matrix{});
    }
    NetBackward(batch_, saved_, *net_).run(pull, [&](Tiles& t) {
      if (!keeps) return upstream(t);
      for (int r = 0; r < t.rows; ++r) {
        load_span(call_.d_input, batch_.source(t.row + r), t.col, t.n, 0, t.z + r * kPitch);
      }
    });
  }

  void write_target_gradient() const {
    const auto write = [&](Index row, Index col, Index n, const Span& span, Real* out) {
      loss_.mass_gradient(state(row), span, out);
      targets_.store_gradient(row, col, n, span, out);
    };
    batch_.each_task([&](const Task& task) { each_span(task, write); });
    batch_.each_row(has_fixed_class_ ? 20 : 0, [&](Index row) {
      Real out[kLanes];
      with_fixed_class(row, [&](const Span& span) { write(row, call_.input.cols, 1, span, out); });
    });
  }

  const Batch& batch_;
  const Call& call_;
  const Saved& saved_;
  const Effective* const net_;
  const RowLoss& loss_;
  const Targets& targets_;
  const Named named_;
  Real* const states_;
  const Index width_, units_;
  const bool has_fixed_class_, attends_;
  Buffer<Real> parts_, attention_;
};

}  // namespace lf::LF_TARGET
