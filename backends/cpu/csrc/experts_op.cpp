// A mixture of experts: routing, and matmuls over the tokens of each expert in use.
#include <cmath>
#include <numeric>
#include <utility>

#include "op_parts.h"

namespace ferrule {
namespace {

struct Pick {
  Index expert;
  float share;
  Index row;  // among all picks, once they are sorted by expert
};

// Up to kMaxBandRows sorted picks of one expert.
struct Group {
  Index expert, first_row, num_rows;

  Index stop_row() const { return first_row + num_rows; }
};

// The first of the highest scores, where NaN is the highest of all.
Index best_of(const float* scores, Index count) {
  auto is_less = [](float a, float b) { return !std::isnan(a) && !(a >= b); };
  return std::max_element(scores, scores + count, is_less) - scores;
}

// The experts whose shares are not zero. If those are too few, the first fills up with none.
void list_shares(Index num_active, const float* shares, Index num_experts, Pick* picks) {
  Index count = 0;
  for (Index expert = 0; expert < num_experts && count < num_active; ++expert) {
    if (shares[expert] != 0) picks[count++] = {expert, shares[expert], 0};
  }
  std::fill(picks + count, picks + num_active, Pick{});
}

// The sum of exp(score - top), to which a sparse mixer admits only the scores near the top.
float mass_below(const Router& router, float top, const float* scores, Index num_experts) {
  float mass = 0;
  for (Index expert = 0; expert < num_experts; ++expert) {
    float score = scores[expert], gap = (top - score) / std::max(std::abs(score), top);
    if (router.routing == Routing::sparse_mixer && gap > 2 * router.jitter) continue;
    mass += std::exp(score - top);
  }
  return mass;
}

// Strikes out the experts of all but the best groups.
void keep_best_groups(const Router& router, std::vector<float>& keys) {
  Index size = keys.size() / router.num_groups;
  std::vector<float> merits(router.num_groups), kept(keys.size(), -INFINITY);
  for (Index group = 0; group < router.num_groups; ++group) {
    float* own = &keys[group * size];
    float& best = own[best_of(own, size)];
    float first = std::exchange(best, -INFINITY);
    merits[group] = first + own[best_of(own, size)];
    best = first;
  }
  for (Index i = 0; i < router.num_active_groups; ++i) {
    Index group = best_of(merits.data(), router.num_groups);
    std::copy_n(&keys[group * size], size, &kept[group * size]);
    merits[group] = -INFINITY;
  }
  keys = std::move(kept);
}

// For the routers that need every expert's probability, which replaces its score.
void route_by_probability(const Router& router, float* scores, Index num_experts, Pick* picks) {
  Routing routing = router.routing;
  bool is_sigmoid = routing == Routing::sigmoid || routing == Routing::normalised_sigmoid;
  float top = scores[best_of(scores, num_experts)];
  float mass = is_sigmoid ? 0 : mass_below(router, top, scores, num_experts);
  std::vector<float> keys(scores, scores + num_experts);
  for (Index expert = 0; expert < num_experts; ++expert) {
    float& score = scores[expert];
    score = is_sigmoid ? 1 / (1 + std::exp(-score)) : std::exp(score - top) / mass;
    if (!router.bias.empty())
      keys[expert] = score + router.bias[expert];
    else if (router.num_groups > 1)
      keys[expert] = score;
  }
  if (router.num_groups > 1) keep_best_groups(router, keys);
  float total = 0;
  for (Index i = 0; i < router.num_active; ++i) {
    Index expert = best_of(keys.data(), num_experts);
    picks[i] = {expert, scores[expert], 0};
    total += scores[expert];
    keys[expert] = -INFINITY;
  }
  if (routing == Routing::normalised || routing == Routing::normalised_sigmoid) {
    for (Index i = 0; i < router.num_active; ++i) picks[i].share /= std::max(total, 1e-20f);
  }
}

// One token's picks, the best first. It strikes each out of the scores.
void pick(const Router& router, float* scores, Index num_experts, Pick* picks) {
  Routing routing = router.routing;
  if (routing == Routing::given) return list_shares(router.num_active, scores, num_experts, picks);
  if (routing == Routing::sigmoid || routing == Routing::normalised_sigmoid ||
      !router.bias.empty() || router.num_groups > 1) {
    return route_by_probability(router, scores, num_experts, picks);
  }
  float top = 0, mass = 0;
  for (Index i = 0; i < router.num_active; ++i) {
    Index expert = best_of(scores, num_experts);
    if (i == 0 || routing == Routing::sparse_mixer) {
      top = scores[expert];
      mass = routing == Routing::normalised ? 0 : mass_below(router, top, scores, num_experts);
    }
    float weight = std::exp(scores[expert] - top);
    if (routing == Routing::normalised) mass += weight;
    picks[i] = {expert, routing == Routing::normalised ? weight : weight / mass, 0};
    scores[expert] = -INFINITY;
  }
  for (Index i = 0; routing == Routing::normalised && i < router.num_active; ++i) {
    picks[i].share /= mass;
  }
}

void route(const Router& router, float* scores, Index num_experts, Pick* picks) {
  pick(router, scores, num_experts, picks);
  if (router.scales.empty()) return;
  for (Index i = 0; i < router.num_active; ++i) picks[i].share *= router.scales[picks[i].expert];
}

void require_none_or(Index size, const char* name, const std::vector<float>& values) {
  if (!values.empty()) require_size(name, values.size(), size);
}

void require_experts(const Router& router, Index num_experts) {
  require(0 < router.num_active && router.num_active <= num_experts, "a token cannot go to ",
          router.num_active, " of ", num_experts, " experts");
  require_none_or(num_experts, "the size of a router's bias", router.bias);
  require_none_or(num_experts, "the number of a router's scales", router.scales);
  require(0 < router.num_active_groups && router.num_active_groups <= router.num_groups &&
              num_experts % router.num_groups == 0,
          "a token cannot go to ", router.num_active_groups, " of ", router.num_groups,
          " equal groups of ", num_experts, " experts");
}

struct RouteOp : Op {
  Router router;
  Index target;

  RouteOp(Router router, Index target) : router(router), target(target) {}

  void check(const Frame& frame) const override { require_experts(router, frame[target].width); }

  void run(const Frame& frame) const override {
    View<float> scores = frame[target];
    std::vector<Pick> picks(scores.num_rows * router.num_active);
    each_row(frame, scores.num_rows, [&](Index token) {
      Pick* own = &picks[token * router.num_active];
      float* row = scores.row(token);
      route(router, row, scores.width, own);
      std::fill_n(row, scores.width, 0.f);
      for (Index i = 0; i < router.num_active; ++i) row[own[i].expert] += own[i].share;
    });
  }
};

struct ExpertsOp : Op {
  Mixture mixture;
  MixtureBuffers buffers;

  ExpertsOp(Mixture mixture, MixtureBuffers buffers)
      : mixture(std::move(mixture)), buffers(buffers) {}

  Index num_experts() const { return mixture.ups.size(); }
  Index hidden_size() const { return mixture.ups[0].panels.in_features; }
  Index inner_size() const { return mixture.ups[0].panels.width; }
  Index scratch_bytes() const override {
    return operand_bytes(kMaxBandRows, std::max(hidden_size(), inner_size()));
  }

  void check(const Frame& frame) const override {
    Index num_tokens = frame[buffers.source].num_rows, count = mixture.router.num_active;
    require_shape("the experts' input", frame[buffers.source], num_tokens, hidden_size());
    require_shape("the experts' scores", frame[buffers.scores], num_tokens, num_experts());
    require_shape("the experts' inner rows", frame[buffers.inner], num_tokens,
                  count * inner_size());
    require_shape("the experts' partial sums", frame[buffers.partial_sums], num_tokens,
                  count * hidden_size());
    require_shape("the experts' output", frame[buffers.target], num_tokens, hidden_size());
  }

  void run(const Frame& frame) const override {
    View<float> source = frame[buffers.source], target = frame[buffers.target];
    Index count = mixture.router.num_active, num_picks = source.num_rows * count;
    View<float> inner = {frame[buffers.inner].data, num_picks, inner_size()};
    View<float> partial_sums = {frame[buffers.partial_sums].data, num_picks, hidden_size()};

    std::vector<Pick> picks(num_picks);
    each_row(frame, source.num_rows, [&](Index token) {
      route(mixture.router, frame[buffers.scores].row(token), num_experts(), &picks[token * count]);
    });
    std::vector<Group> groups = sort(picks);
    std::vector<const float*> inputs(num_picks);
    for (Index i = 0; i < num_picks; ++i) inputs[picks[i].row] = source.row(i / count);
    if (mixture.scales_input) {  // the partial sums' room is free until the second matmul
      each_row(frame, num_picks, [&](Index i) {
        Pick& pick = picks[i];
        float* scaled = partial_sums.row(pick.row);
        frame.machine.kernels.scale_and_add(inputs[pick.row], pick.share, nullptr, source.width,
                                            scaled);
        inputs[pick.row] = scaled;
        pick.share = pick.share != 0;
      });
    }
    multiply(frame, mixture.ups, mixture.up_bias, mixture.activation, groups, inputs, inner);
    for (Index row = 0; row < num_picks; ++row) inputs[row] = inner.row(row);
    multiply(frame, mixture.downs, mixture.down_bias, Activation::none, groups, inputs,
             partial_sums);

    // A token's partial sums are added in the order of its picks, whatever else is in the step.
    each_row(frame, target.num_rows, [&](Index token) {
      float* sum = target.row(token);
      for (Index i = 0; i < count; ++i) {
        const Pick& pick = picks[token * count + i];
        frame.machine.kernels.scale_and_add(partial_sums.row(pick.row), pick.share,
                                            i ? sum : nullptr, target.width, sum);
      }
    });
  }

  // Gives each pick its row.
  std::vector<Group> sort(std::vector<Pick>& picks) const {
    std::vector<Index> starts(num_experts() + 1);
    for (Pick& pick : picks) pick.row = starts[pick.expert + 1]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (Pick& pick : picks) pick.row += starts[pick.expert];

    std::vector<Group> groups;
    for (Index expert = 0; expert < num_experts(); ++expert) {
      for (Index row = starts[expert], stop = starts[expert + 1]; row < stop;) {
        Index num_rows = ceil_div(stop - row, ceil_div(stop - row, kMaxBandRows));
        groups.push_back({expert, row, num_rows});
        row += num_rows;
      }
    }
    return groups;
  }

  // A task is one panel of one group. Groups go in waves of as many as the scratch memory holds.
  void multiply(const Frame& frame, const std::vector<Matrix>& weights,
                const std::vector<float>& biases, Activation activation,
                const std::vector<Group>& groups, const std::vector<const float*>& inputs,
                View<float> output) const {
    Machine& machine = frame.machine;
    bool is_gated = weights[0].panels.is_gated;
    Index bias_size = biases.size() / num_experts();
    Index num_panels = weights[0].panels.num_panels, depth = weights[0].panels.in_features;
    Index thread_rows = std::min(kMaxBandRows, ceil_div(output.num_rows, machine.team.size()));
    char* operands = machine.scratch(operand_bytes(thread_rows, depth)).data;
    auto matmul_of = [&](const Group& group, const float* input) {
      return Matmul{weights[group.expert].panels,
                    {},
                    activation,
                    bias_size ? &biases[group.expert * bias_size] : nullptr,
                    input,
                    nullptr,
                    output.data,
                    output.width,
                    machine.quantizes_inputs,
                    is_gated && mixture.gating ? &*mixture.gating : nullptr};
    };

    for (auto wave = groups.begin(); wave != groups.end();) {
      Index start = wave->first_row;
      auto group_of = [&](Index row) {
        return std::partition_point(wave, groups.end(),
                                    [=](const Group& group) { return group.stop_row() <= row; });
      };
      auto band_of = [&](const Group& group, Index first_row) {
        char* operand = operands + operand_bytes(group.first_row - start, depth);
        return Band{first_row, group.num_rows, operand};
      };
      auto end = group_of(start + thread_rows * machine.team.size());
      each_row(frame, end[-1].stop_row() - start, [&](Index i) {
        const Group& group = *group_of(start + i);
        Index row = start + i - group.first_row;
        // The band starts so far back that this row of it is the input's first.
        machine.kernels.prepare(matmul_of(group, inputs[start + i]), band_of(group, -row), row);
      });
      machine.team.run((end - wave) * num_panels, [&](Index task, Index) {
        const Group& group = wave[task / num_panels];
        machine.kernels.multiply(matmul_of(group, nullptr), band_of(group, group.first_row),
                                 task % num_panels);
      });
      wave = end;
    }
  }
};

}  // namespace

std::unique_ptr<Op> route_op(Router router, Index target) {
  return std::make_unique<RouteOp>(router, target);
}

std::unique_ptr<Op> experts_op(Mixture mixture, MixtureBuffers buffers) {
  Index num_experts = mixture.ups.size();
  require_experts(mixture.router, num_experts);
  require_size("the number of experts' second matrices", mixture.downs.size(), num_experts);
  const Panels& first = mixture.ups[0].panels;
  for (Index expert = 0; expert < num_experts; ++expert) {
    const Panels &up = mixture.ups[expert].panels, &down = mixture.downs[expert].panels;
    require(up.is_gated == first.is_gated && up.in_features == first.in_features &&
                up.width == first.width && !down.is_gated && down.in_features == up.width &&
                down.width == up.in_features,
            "expert ", expert, first.is_gated ? " is not a gated" : " is not an ungated",
            " MLP from ", first.in_features, " through ", first.width, " and back");
  }
  require(first.is_gated || !mixture.gating, "experts with no gate take no gating");
  Index num_up_rows = num_experts * (first.is_gated ? 2 : 1) * first.width;
  require_none_or(num_up_rows, "the size of the first bias", mixture.up_bias);
  require_none_or(num_experts * first.in_features, "the size of the second", mixture.down_bias);
  return std::make_unique<ExpertsOp>(std::move(mixture), buffers);
}

}  // namespace ferrule
