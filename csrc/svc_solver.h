// Block coordinate descent on the dual of the Weston-Watkins SVM:
//
//   primal = |W|² / 2 + Σ_i cap_i Σ_{j ≠ y_i} max(h_ij, 0),   h_ij = 1 + (w_j − w_{y_i})·x_i
//   W      = Σ_ij b_ij (e_{y_i} − e_j) x_iᵀ,                  0 ≤ b_ij ≤ cap_i
//
// With many classes nearly every b_ij is 0, so only a short list of duals is kept for each example.
// `survey` scores every class, which gives the exact duality gap and new lists. `descend` then
// solves the examples' blocks over those lists, at a cost that does not grow with the classes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include "svc_subproblem.h"
#include "svc_weights.h"

namespace lf::svc {

// Compressed sparse rows, whose columns strictly increase.
struct Problem {
  size_t examples, features, classes;
  const int64_t* starts;
  const int32_t* columns;
  const double* values;
  const int32_t* labels;
  const double* caps;
};

struct Progress {
  double primal, gap;
};

class Solver {
 public:
  // `weights` is classes × features. `poll` is called every few milliseconds, and may throw.
  Solver(const Problem& problem, double* weights, uint64_t seed, std::function<void()> poll)
      : problem_(problem),
        weights_(weights, problem.classes, problem.features),
        random_(seed),
        poll_(std::move(poll)),
        starts_(problem.examples + 1),
        scores_(weights_.padded_classes()),
        block_(problem.classes),
        sorted_(problem.classes) {}

  Progress survey() {
    Progress progress{0, 0};
    for (size_t j = 0; j < problem_.classes; ++j) {
      progress.primal += weights_.freeze(j) / 2;
      spend(problem_.features);
    }
    std::vector<Dual> duals;
    duals.reserve(duals_.size());
    queue_.clear();
    for (size_t i = 0; i < problem_.examples; ++i) {
      const size_t first = duals.size();
      relist(i, duals, progress);
      starts_[i] = first;
    }
    starts_.back() = duals.size();
    duals_.swap(duals);
    return progress;
  }

  // Sweeps over the listed duals until their part of the gap is below `target`, or until the lists
  // are likely to be stale.
  void descend(double target) {
    const size_t entries = size_t(problem_.starts[problem_.examples]) + problem_.examples;
    const double survey_cost = double(entries + problem_.features) * double(scores_.size());
    const uint64_t began = work_;
    while (!queue_.empty() && double(work_ - began) < kSurveysPerDescent * survey_cost) {
      const uint64_t before = work_;
      const Tally tally = sweep(queue_.size());
      const double deviation = std::sqrt(tally.squares / std::max(tally.unsolved, 1.0));
      slack_ = std::min(1.0, kSlackDeviations * deviation);
      if (tally.gap <= target) break;
      const auto finished = [](const Block& block) { return block.size == 0; };
      queue_.erase(std::remove_if(queue_.begin(), queue_.end(), finished), queue_.end());
      revisit_worst(tally.gap, work_ - before);
    }
  }

 private:
  static constexpr uint64_t kPollWork = 1 << 23;  // multiply-adds
  // Tuned for the time to a gap of 1e-3 on aloi (1,000 classes) and letter (26).
  static constexpr size_t kNewDuals = 16;          // that a survey may add to a short list
  static constexpr double kSurveysPerDescent = 8;  // the most work between two surveys
  static constexpr double kSlackDeviations = 0.5;  // of the unsolved duals' h
  static constexpr double kWorstMultiple = 2;      // of the mean gap, for a block to be revisited
  static constexpr double kRevisitShare = 0.1;     // of those blocks' gap, at which revisits end
  static constexpr size_t kSweepCost = 4;          // of a multiply-add in a sweep; a survey's is 1

  struct Dual {
    double value;
    int32_t rival;
  };

  // An example, with its first `size` duals still in play.
  struct Block {
    size_t example, first, size;
    double inverse_norm, gap;
  };

  Row row(size_t i) const {
    const int64_t start = problem_.starts[i];
    return {problem_.columns + start, problem_.values + start,
            size_t(problem_.starts[i + 1] - start)};
  }

  // Not std::uniform_int_distribution, whose results differ between standard libraries.
  size_t random_below(size_t bound) { return size_t(random_() % bound); }

  void spend(uint64_t work) {
    work_ += work;
    if (work_ < next_poll_) return;
    next_poll_ = work_ + kPollWork;
    poll_();
  }

  // Without a branch, which would be mispredicted for half the classes early on.
  static double positive_part(double h) { return (h + std::abs(h)) / 2; }

  // A pair's part of primal − dual. It is never negative, so the sum does not cancel.
  static double gap_of(double h, double b, double cap) { return h > 0 ? (cap - b) * h : -b * h; }

  // Whether a dual is pressed against a bound too firmly to leave it soon.
  bool settled(double h, double b, double cap) const {
    return (b == 0 && h < -slack_) || (b == cap && h > slack_);
  }

  // Fills `candidates_` with the `room` classes of largest h. Returns the sum of all hinges.
  double find_candidates(double offset, size_t room) {
    double bar = -slack_, hinges = 0;
    const auto keep_best = [&] {
      std::nth_element(candidates_.begin(), candidates_.begin() + (room - 1), candidates_.end(),
                       [](const Dual& a, const Dual& b) { return a.value > b.value; });
      candidates_.resize(room);
      bar = candidates_.back().value;
    };
    candidates_.clear();
    // A random start breaks ties, as at W = 0, differently for each example.
    const size_t start = random_below(problem_.classes);
    for (auto [from, to] : {std::pair(start, problem_.classes), std::pair(size_t(0), start)}) {
      for (size_t j = from; j < to; ++j) {
        const double h = offset + scores_[j];
        hinges += positive_part(h);
        if (!(h > bar)) continue;
        candidates_.push_back({h, int32_t(j)});
        if (candidates_.size() == 3 * room) keep_best();
      }
    }
    if (candidates_.size() > room) keep_best();
    return hinges;
  }

  // Adds example i to `progress`, and its new list to `duals`: first those in play, then the rest.
  void relist(size_t i, std::vector<Dual>& duals, Progress& progress) {
    // The score of the label and of classes already listed, which must not become candidates.
    constexpr double kListed = std::numeric_limits<double>::lowest() / 2;
    const Row x = row(i);
    const double cap = problem_.caps[i];
    weights_.score_all(x, scores_.data());
    spend((x.size + 1) * scores_.size());
    const double offset = 1 - scores_[problem_.labels[i]];
    scores_[problem_.labels[i]] = kListed;

    const size_t first = duals.size();
    double hinges = 0, gap = 0;
    at_cap_.clear();
    for (size_t e = starts_[i]; e < starts_[i + 1]; ++e) {
      const Dual dual = duals_[e];
      if (dual.value == 0) continue;
      const double h = offset + std::exchange(scores_[dual.rival], kListed);
      hinges += std::max(h, 0.0);
      gap += gap_of(h, dual.value, cap);
      (settled(h, dual.value, cap) ? at_cap_ : duals).push_back(dual);
    }

    // A list may double, so one that must hold every class gets there in a few surveys.
    const size_t room = std::max(kNewDuals, duals.size() - first + at_cap_.size());
    const double unlisted = find_candidates(offset, room);
    progress.primal += cap * (hinges + unlisted);
    progress.gap += gap + cap * unlisted;
    for (const Dual& candidate : candidates_) duals.push_back({0, candidate.rival});

    if (duals.size() > first) {
      // An all-zero row gets a huge finite step, which sends its duals to the cap.
      double norm = std::numeric_limits<double>::min();
      for (size_t f = 0; f < x.size; ++f) norm += x.values[f] * x.values[f];
      queue_.push_back({i, first, duals.size() - first, 1 / norm, 0});
    }
    duals.insert(duals.end(), at_cap_.begin(), at_cap_.end());
  }

  struct Tally {
    double gap = 0, squares = 0, unsolved = 0;
  };

  // Solves one block, and takes its settled duals out of play.
  void update(Block& block, Tally& tally) {
    const Row x = row(block.example);
    const double cap = problem_.caps[block.example];
    const int32_t label = problem_.labels[block.example];
    Dual* duals = duals_.data() + block.first;
    spend(kSweepCost * (block.size + 1) * (x.size + 16));

    const double offset = 1 - weights_.dot(x, label);
    double total = 0;
    block.gap = 0;
    for (size_t e = 0; e < block.size;) {
      const double b = duals[e].value, h = offset + weights_.dot(x, duals[e].rival);
      if (settled(h, b, cap)) {
        std::swap(duals[e], duals[--block.size]);
        continue;
      }
      const double gap = gap_of(h, b, cap);
      block.gap += gap;
      tally.squares += gap > 0 ? h * h : 0;
      tally.unsolved += gap > 0;
      total += b;
      block_[e++] = h * block.inverse_norm + b;
    }
    tally.gap += block.gap;
    for (size_t e = 0; e < block.size; ++e) block_[e] += total;
    solve_subproblem(block_.data(), block.size, cap, sorted_.data());

    double moved = 0;
    for (size_t e = 0; e < block.size; ++e) {
      const double change = block_[e] - std::exchange(duals[e].value, block_[e]);
      if (change != 0) weights_.add(x, -change, duals[e].rival);
      moved += change;
    }
    if (moved != 0) weights_.add(x, moved, label);
  }

  // Visits the first `count` blocks in random order, and adds up what they showed on arrival.
  Tally sweep(size_t count) {
    for (size_t q = count; q > 1; --q) std::swap(queue_[q - 1], queue_[random_below(q)]);
    Tally tally;
    for (size_t q = 0; q < count; ++q) {
      // The order defeats the hardware's prefetcher.
      if (q + 4 < count) {
        const size_t i = queue_[q + 4].example;
        __builtin_prefetch(problem_.starts + i);
        __builtin_prefetch(problem_.labels + i);
        __builtin_prefetch(problem_.caps + i);
        const Row next = row(queue_[q + 2].example);
        for (size_t f = 0; f < std::min<size_t>(next.size, 64); f += 8) {
          __builtin_prefetch(next.values + f);
          __builtin_prefetch(next.columns + f);
        }
        __builtin_prefetch(duals_.data() + queue_[q + 2].first);
      }
      update(queue_[q], tally);
    }
    return tally;
  }

  // Similar examples with different labels undo each other's steps, and come to hold most of the
  // gap. Spends about `work` on such blocks alone.
  void revisit_worst(double gap, uint64_t work) {
    const double bar = kWorstMultiple * gap / double(queue_.size() + 1);
    size_t count = 0;
    for (Block& block : queue_) {
      if (block.gap > bar) std::swap(block, queue_[count++]);
    }
    const uint64_t end = work_ + work;
    double enough = 0;
    while (work_ < end) {
      const double left = sweep(count).gap;
      if (left <= enough) break;
      enough = std::max(enough, kRevisitShare * left);
    }
  }

  const Problem problem_;
  Weights weights_;
  std::mt19937_64 random_;
  const std::function<void()> poll_;
  uint64_t work_ = 0, next_poll_ = 0;
  double slack_ = 1;  // how far h still moves between visits

  std::vector<size_t> starts_;  // of each example's list in `duals_`
  std::vector<Dual> duals_;
  std::vector<Block> queue_;

  std::vector<double> scores_, block_, sorted_;
  std::vector<Dual> at_cap_, candidates_;  // a candidate's value is its h
};

}  // namespace lf::svc
