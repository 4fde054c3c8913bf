// The Python bindings. Arrays are never converted: a wrong dtype, rank or stride is a TypeError.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "isa.h"
#include "ops.h"
#include "pooling_ops.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ferrule {
namespace {

template <size_t Rank, class... Type>
using Array = nb::ndarray<Type..., nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
using Ints = Array<1, const int32_t>;
using Floats = Array<1, const float>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// All axes but the last become rows.
template <class A>
View<typename A::Scalar> view(const A& array) {
  if (!array.is_valid()) return {};
  Index num_rows = array.shape(0), last = array.ndim() - 1;
  for (Index axis = 1; axis < last; ++axis) num_rows *= array.shape(axis);
  return {array.data(), num_rows, last ? Index(array.shape(last)) : 1};
}

std::vector<float> copy(const Floats& array) { return {array.data(), array.data() + array.size()}; }

Format format_of(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  if (dtype == nb::dtype<float>()) return Format::float32;
  if (dtype == nb::dlpack::dtype{uint8_t(Code::Float), 16, 1}) return Format::float16;
  if (dtype == nb::dlpack::dtype{uint8_t(Code::Bfloat), 16, 1}) return Format::bfloat16;
  throw nb::type_error("weights and caches must be float32, float16 or bfloat16");
}

// All axes but the last become rows.
template <class A>
PlainMatrix plain_matrix(const A& array) {
  require(array.size() > 0, "a matrix cannot be empty");
  Index width = array.shape(array.ndim() - 1);
  return {array.data(), format_of(array.dtype()), Index(array.size()) / width, width};
}

// Every layer's cache, unwrapped once for all steps.
struct Caches {
  using Strided = nb::ndarray<nb::ndim<5>, nb::device::cpu>;  // there may be gaps between blocks
  std::vector<Strided> arrays;
  std::vector<Cache> layers;

  explicit Caches(const nb::sequence& tensors) {
    for (nb::handle tensor : tensors) {
      Strided array;
      if (!nb::try_cast(tensor, array, false)) {
        throw nb::type_error("a cache must be a CPU tensor with five axes");
      }
      auto size = [&](size_t axis) { return Index(array.shape(axis)); };
      require(size(1) > 0 && (size(3) == 1 || size(3) == 2) && size(4) % kPageTokens == 0,
              "a cache must be [blocks, pages, heads, 1 or 2, ", kPageTokens, " * head_dim]");
      Index block = 1;
      for (size_t axis = 4; axis > 0; block *= size(axis--)) {
        if (size(axis) > 1 && array.stride(axis) != block) {
          throw nb::type_error("a cache's blocks must each be contiguous");
        }
      }
      Index gap = size(0) > 1 ? array.stride(0) - block : 0;
      require(gap >= 0, "a cache's blocks cannot overlap");
      layers.push_back({array.data(), format_of(array.dtype()), size(0), size(1) * kPageTokens,
                        size(2), size(4) / kPageTokens, size(3) == 1, gap});
      arrays.push_back(array);
    }
  }
};

// The same for the recurrent layers' states.
struct States {
  std::vector<Array<2, float>> arrays;
  std::vector<View<float>> layers;

  explicit States(const nb::sequence& tensors) {
    for (nb::handle tensor : tensors) {
      if (!nb::try_cast(tensor, arrays.emplace_back(), false)) {
        throw nb::type_error("states must be a contiguous float32 matrix");
      }
      layers.push_back(view(arrays.back()));
    }
  }
};

auto exact(const char* name) { return nb::arg(name).noconvert(); }
auto optional(const char* name) { return nb::arg(name).noconvert() = nb::none(); }

void bind_machine(nb::module_& m) {
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.def("instruction_sets", instruction_sets);
  m.def("trim_heap", trim_heap);
  m.def(
      "zeros",
      [](Index num_bytes, bool huge_pages) {
        using Owner = std::shared_ptr<char>;
        auto* owner = new Owner(map_zeros(num_bytes, huge_pages));
        nb::capsule capsule(owner, [](void* p) noexcept { delete static_cast<Owner*>(p); });
        return nb::ndarray<nb::numpy, uint8_t>(owner->get(), {size_t(num_bytes)}, capsule);
      },
      "num_bytes"_a, "huge_pages"_a);

  nb::class_<Machine>(m, "Machine")
      .def(nb::init<std::string, Index, bool>(), "isa"_a, "num_threads"_a,
           "quantize_activations"_a = true)
      .def_rw("is_dry", &Machine::is_dry)
      .def_ro("dry_bytes", &Machine::dry_bytes)
      .def("close", &Machine::close, WithoutGil());
}

void bind_weights(nb::module_& m) {
  nb::enum_<Format>(m, "BlockFormat")
      .value("q8_0", Format::q8_0)
      .value("q4_0", Format::q4_0)
      .value("q5_0", Format::q5_0)
      .value("q4_k", Format::q4_k)
      .value("q5_k", Format::q5_k)
      .value("q6_k", Format::q6_k)
      .value("q2_k", Format::q2_k)
      .value("q3_k", Format::q3_k)
      .value("iq4_nl", Format::iq4_nl)
      .value("mxfp4", Format::mxfp4)
      .value("int4_g128", Format::int4_g128)
      .value("int4_g32", Format::int4_g32)
      .value("int8_g128", Format::int8_g128)
      .value("int8_g32", Format::int8_g32)
      .value("fp8_g128", Format::fp8_g128)
      .value("fp8_g32", Format::fp8_g32)
      .value("fp4_g16", Format::fp4_g16)
      .value("table", Format::table);

  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Machine& machine, const Array<2, nb::ro>& data, bool gated,
             std::optional<Format> blocks, bool consume, const std::vector<int8_t>& table) {
            if (blocks && data.dtype() != nb::dtype<uint8_t>()) {
              throw nb::type_error("weights in blocks must be uint8");
            }
            Format format = blocks ? *blocks : format_of(data.dtype());
            Index row_bytes = data.shape(1) * data.itemsize();
            nb::gil_scoped_release released;
            new (self) Matrix(machine, data.data(), format, data.shape(0), row_bytes, gated,
                              consume, table);
          },
          "machine"_a, exact("data"), "gated"_a, optional("blocks"), "consume"_a = false,
          "table"_a = std::vector<int8_t>());

  nb::class_<NormWeights>(m, "Norm").def(
      "__init__",
      [](NormWeights* self, const Floats& gain, const Floats& bias, float eps, bool centred) {
        if (bias.is_valid()) require_size("the size of a norm's bias", bias.size(), gain.size());
        new (self) NormWeights{copy(gain), copy(bias), eps, centred};
      },
      exact("gain"), exact("bias").none(), "eps"_a, "centred"_a);

  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("relu2", Activation::relu2)
      .value("sigmoid", Activation::sigmoid);

  nb::enum_<Routing>(m, "Routing")
      .value("softmax", Routing::softmax)
      .value("normalised", Routing::normalised)
      .value("sigmoid", Routing::sigmoid)
      .value("normalised_sigmoid", Routing::normalised_sigmoid)
      .value("sparse_mixer", Routing::sparse_mixer)
      .value("given", Routing::given);

  nb::class_<Router>(m, "Router")
      .def(
          "__init__",
          [](Router* self, Index num_active, Routing routing, float jitter, const Floats& bias,
             Index num_groups, Index num_active_groups, const Floats& scales) {
            new (self) Router{num_active, routing,           jitter,      copy(bias),
                              num_groups, num_active_groups, copy(scales)};
          },
          "num_active"_a, "routing"_a, "jitter"_a = 0, optional("bias"), "num_groups"_a = 1,
          "num_active_groups"_a = 1, optional("scales"));

  nb::class_<Gating>(m, "Gating")
      .def(nb::init<float, float, float>(), "limit"_a, "alpha"_a, "up_offset"_a);

  nb::enum_<Function>(m, "Function")
      .value("scale", Function::scale)
      .value("shift", Function::shift)
      .value("soft_cap", Function::soft_cap)
      .value("at_most", Function::at_most)
      .value("at_least", Function::at_least);
}

void bind_layout(nb::module_& m) {
  nb::class_<Caches>(m, "Caches").def(nb::init<nb::sequence>());
  nb::class_<States>(m, "States").def(nb::init<nb::sequence>());

  struct Arrays {
    Ints positions, query_starts, seq_lens;
    Array<2, const int32_t> slots;
    Array<3, const int32_t> block_tables;
    std::shared_ptr<Caches> caches;
    Ints horizons;
  };
  nb::class_<Layout>(m, "Layout")
      .def(
          "__init__",
          [](Layout* self, std::shared_ptr<Caches> caches, Ints positions, Ints query_starts,
             Ints seq_lens, Array<2, const int32_t> slots, Array<3, const int32_t> block_tables,
             Ints horizons) {
            Layout layout = {
                view(positions),
                view(query_starts),
                view(seq_lens),
                view(slots),
                view(block_tables),
                {caches->layers.data(), Index(caches->layers.size())},
                std::make_shared<Arrays>(Arrays{positions, query_starts, seq_lens, slots,
                                                block_tables, caches, horizons})};
            layout.horizons = view(horizons);
            layout.survey();
            new (self) Layout(std::move(layout));
          },
          "caches"_a, exact("positions"), exact("query_starts"), exact("seq_lens"), exact("slots"),
          exact("block_tables"), optional("horizons"))
      .def(
          "add_states",
          [](Layout& layout, std::shared_ptr<States> states, Array<2, const int32_t> table) {
            layout.states = {states->layers.data(), Index(states->layers.size())};
            layout.state_table = view(table);
            layout.keep_states =
                std::make_shared<std::pair<decltype(states), decltype(table)>>(states, table);
          },
          "states"_a, exact("table"));
}

NormWeights or_empty(const NormWeights* norm) { return norm ? *norm : NormWeights{}; }

RotaryTable rotary_table(const Array<2, const float>& cos_sin, bool reads_rotary_rows) {
  return {view(cos_sin), std::make_shared<Array<2, const float>>(cos_sin), reads_rotary_rows};
}

void bind_program(nb::module_& m) {
  nb::enum_<PoolMode>(m, "PoolMode")
      .value("first", PoolMode::first)
      .value("last", PoolMode::last)
      .value("max", PoolMode::max)
      .value("mean", PoolMode::mean)
      .value("mean_sqrt_len", PoolMode::mean_sqrt_len)
      .value("weighted_mean", PoolMode::weighted_mean);

  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Machine>, Index, Index>(), "machine"_a, "num_inputs"_a,
           "num_outputs"_a)
      .def_prop_ro("num_ops", &Program::num_ops)
      .def("buffer", &Program::add_buffer, "width"_a, "selected"_a)
      .def("workspace_bytes", &Program::workspace_bytes)
      .def(
          "embed",
          [](Program& p, Matrix table, Index target, bool by_position, float scale,
             std::optional<Index> first_id) {
            p.add(embed_op(table, target, {by_position, scale, first_id}));
          },
          "table"_a, "target"_a, "by_position"_a = false, "scale"_a = 1.f, optional("first_id"))
      .def("overlay",
           [](Program& p, Index source, Index target) { p.add(overlay_op(source, target)); })
      .def("pad", [](Program& p, Index source, Index before,
                     Index target) { p.add(pad_op(source, before, target)); })
      .def("reorder",
           [](Program& p, Index source, const Ints& order, Index target) {
             p.add(reorder_op(source, {order.data(), order.data() + order.size()}, target));
           })
      .def("add", [](Program& p, Index source, Index residual,
                     Index target) { p.add(add_op(source, residual, target)); })
      .def("multiply", [](Program& p, Index source, Index factors,
                          Index target) { p.add(multiply_op(source, factors, target)); })
      .def("map", [](Program& p, Function function, float constant, Index source,
                     Index target) { p.add(map_op(function, constant, source, target)); })
      .def("copy", [](Program& p, Index source, Index start, Index width, Index target,
                      Index at) { p.add(copy_op(source, start, width, target, at)); })
      .def("select",
           [](Program& p, Index source, Index target) { p.add(select_op(source, target)); })
      .def("pool", [](Program& p, PoolMode mode, Index source,
                      Index target) { p.add(pool_op(mode, source, target)); })
      .def(
          "attend_ragged",
          [](Program& p, Index source, Index target, Index num_heads, Index num_kv_heads,
             Index head_dim, Index window, float scale, float soft_cap, bool is_causal,
             Array<2, const float> bias, Array<2, const float> cos_sin, bool reads_rotary_rows,
             const NormWeights* query_norm, const NormWeights* key_norm) {
            p.add(ragged_attention_op(
                {num_heads, num_kv_heads, head_dim, window, scale, soft_cap, is_causal, view(bias),
                 std::make_shared<decltype(bias)>(bias), rotary_table(cos_sin, reads_rotary_rows),
                 or_empty(query_norm), or_empty(key_norm)},
                source, target));
          },
          "source"_a, "target"_a, "num_heads"_a, "num_kv_heads"_a, "head_dim"_a, "window"_a,
          "scale"_a, "soft_cap"_a, "is_causal"_a, optional("bias"), optional("cos_sin"),
          "reads_rotary_rows"_a = false, optional("query_norm"), optional("key_norm"))
      .def(
          "norm",
          [](Program& p, NormWeights norm, Index source, Index target, Index num_groups,
             std::optional<Index> gates, Activation activation) {
            p.add(norm_op(norm, num_groups, source, gates, activation, target));
          },
          "norm"_a, "source"_a, "target"_a, "num_groups"_a = 1, optional("gates"),
          "activation"_a = Activation::none)
      .def("gate", [](Program& p, Activation activation, Index source,
                      Index target) { p.add(gate_op(activation, source, target)); })
      .def(
          "matmul",
          [](Program& p, std::vector<Matrix> parts, Index source, Index target, const Floats& bias,
             const NormWeights* norm, Activation activation, std::optional<Index> residual) {
            p.add(
                matmul_op(parts, copy(bias), or_empty(norm), activation, source, residual, target));
          },
          "parts"_a, "source"_a, "target"_a, optional("bias"), optional("norm"),
          "activation"_a = Activation::none, optional("residual"))
      .def(
          "adapt",
          [](Program& p, Array<4, nb::ro> down, Array<3, nb::ro> up, std::vector<Index> widths,
             Index source, Index target, Index low, bool selected, std::optional<Index> first_id) {
            auto keep = std::make_shared<std::pair<decltype(down), decltype(up)>>(down, up);
            Index num_slots = down.shape(0);
            p.add(adapter_op({plain_matrix(down), plain_matrix(up), num_slots, widths, keep},
                             {source, target, low, selected, first_id}));
          },
          exact("down"), exact("up"), "widths"_a, "source"_a, "target"_a, "low"_a, "selected"_a,
          "first_id"_a = nb::none())
      .def(
          "rotate",
          [](Program& p, Array<2, const float> cos_sin, bool reads_rotary_rows, Index head_dim,
             Index target) {
            p.add(rotary_op(rotary_table(cos_sin, reads_rotary_rows), head_dim, target));
          },
          exact("cos_sin"), "reads_rotary_rows"_a, "head_dim"_a, "target"_a)
      .def(
          "attend",
          [](Program& p, Index source, Index target, Index num_heads, Index num_kv_heads,
             Index head_dim, Index window, float scale, float soft_cap, Index index, Index group,
             Array<2, const float> cos_sin, bool reads_rotary_rows, const NormWeights* query_norm,
             const NormWeights* key_norm, bool is_chunked, const Floats& sinks,
             const NormWeights* value_norm, Index latent_dim, bool sees_ahead) {
            AttentionLayer layer = {num_heads,
                                    num_kv_heads,
                                    head_dim,
                                    window,
                                    scale,
                                    soft_cap,
                                    index,
                                    group,
                                    rotary_table(cos_sin, reads_rotary_rows),
                                    or_empty(query_norm),
                                    or_empty(key_norm),
                                    is_chunked,
                                    copy(sinks),
                                    or_empty(value_norm),
                                    latent_dim};
            layer.sees_ahead = sees_ahead;
            p.add(attention_op(layer, source, target));
          },
          "source"_a, "target"_a, "num_heads"_a, "num_kv_heads"_a, "head_dim"_a, "window"_a,
          "scale"_a, "soft_cap"_a, "index"_a, "group"_a, optional("cos_sin"),
          "reads_rotary_rows"_a = false, optional("query_norm"), optional("key_norm"),
          "is_chunked"_a = false, optional("sinks"), optional("value_norm"), "latent_dim"_a = 0,
          "sees_ahead"_a = false)
      .def(
          "multiply_heads",
          [](Program& p, std::vector<Matrix> matrices, Index source, Index target,
             std::optional<Index> tails) {
            p.add(heads_matmul_op(matrices, source, tails, target));
          },
          "matrices"_a, "source"_a, "target"_a, optional("tails"))
      .def("gain", [](Program& p, const Floats& factors, Index source,
                      Index target) { p.add(gain_op(copy(factors), source, target)); })
      .def(
          "convolve",
          [](Program& p, Index source, Index target, Index index, Array<2, const float> weight,
             const Floats& bias, Activation activation) {
            std::vector<float> values(weight.data(), weight.data() + weight.size());
            Index kernel_size = weight.shape(0), num_channels = weight.shape(1);
            p.add(convolution_op({num_channels, kernel_size, activation, values, copy(bias), index},
                                 source, target));
          },
          "source"_a, "target"_a, "index"_a, exact("weight"), exact("bias").none(), "activation"_a)
      .def(
          "scan",
          [](Program& p, Index source, Index dt, Index target, Index index, Index num_heads,
             Index num_key_heads, Index key_dim, Index value_dim, const Floats& rates,
             const Floats& dt_bias, const Floats& skip, std::optional<Index> beta) {
            p.add(scan_op({num_heads, num_key_heads, key_dim, value_dim, copy(rates), copy(dt_bias),
                           copy(skip), index},
                          {source, dt, beta, target}));
          },
          "source"_a, "dt"_a, "target"_a, "index"_a, "num_heads"_a, "num_key_heads"_a, "key_dim"_a,
          "value_dim"_a, exact("rates"), exact("dt_bias"), optional("skip"), "beta"_a = nb::none())
      .def("route",
           [](Program& p, Router router, Index target) { p.add(route_op(router, target)); })
      .def(
          "experts",
          [](Program& p, std::vector<Matrix> ups, std::vector<Matrix> downs, Index source,
             Index target, Index scores, Index inner, Index partial_sums, Activation activation,
             Router router, const Floats& up_bias, const Floats& down_bias,
             std::optional<Gating> gating, bool scales_input) {
            p.add(experts_op({ups, downs, activation, router, copy(up_bias), copy(down_bias),
                              gating, scales_input},
                             {source, target, scores, inner, partial_sums}));
          },
          "ups"_a, "downs"_a, "source"_a, "target"_a, "scores"_a, "inner"_a, "partial_sums"_a,
          "activation"_a, "router"_a, optional("up_bias"), optional("down_bias"),
          "gating"_a = nb::none(), "scales_input"_a = false)
      .def(
          "run",
          [](const Program& p, const nb::list& external, Index num_tokens, const Ints& token_ids,
             const Ints& logit_indices, const Layout* layout, const Ints& rotary_rows,
             const Ints& is_embedded, const Ints& adapter_slots, bool linger,
             const Array<1, double>& seconds) {
            std::vector<Array<2, float>> arrays(external.size());
            std::vector<View<float>> views;
            for (size_t i = 0; i < arrays.size(); ++i) {
              if (!nb::try_cast(external[i], arrays[i], false)) {
                throw nb::type_error("a buffer must be a contiguous float32 matrix");
              }
              views.push_back(view(arrays[i]));
            }
            Step step = {num_tokens,        view(token_ids),   view(logit_indices), layout,
                         view(rotary_rows), view(is_embedded), view(adapter_slots)};
            nb::gil_scoped_release released;
            p.run(std::move(views), step, linger, view(seconds));
          },
          "external"_a, "num_tokens"_a, optional("token_ids"), optional("logit_indices"),
          optional("layout"), optional("rotary_rows"), optional("is_embedded"),
          optional("adapter_slots"), "linger"_a = false, optional("seconds"));
}

// Arrays passed by name, which the call's keywords keep alive.
class Fields {
 public:
  explicit Fields(nb::dict arrays) : arrays_(arrays) {}

  template <size_t Rank = 1, class T>
  void read(const char* name, View<T>& field) const {
    Array<Rank, T> array;
    if (!nb::try_cast(arrays_[name], array, false)) {
      throw nb::type_error((text(name) + " has the wrong dtype, rank or strides").c_str());
    }
    field = view(array);
  }

 private:
  nb::dict arrays_;
};

void sample_arrays(Machine& machine, const Array<2, const float>& logits,
                   const nb::kwargs& arrays) {
  Fields fields(arrays);
  Sampling sampling;
  fields.read("rows", sampling.rows);
  fields.read("targets", sampling.targets);
  fields.read("key0", sampling.key0);
  fields.read("key1", sampling.key1);
  fields.read("num_logprobs", sampling.num_logprobs);
  fields.read("has_bias", sampling.has_bias);
  fields.read("has_penalties", sampling.has_penalties);
  fields.read("top_k", sampling.top_k);
  fields.read("temperature", sampling.temperature);
  fields.read("top_p", sampling.top_p);
  fields.read("min_p", sampling.min_p);
  fields.read("repetition_penalty", sampling.repetition_penalty);
  fields.read("frequency_penalty", sampling.frequency_penalty);
  fields.read("presence_penalty", sampling.presence_penalty);

  SamplerState state;
  fields.read("last_token_ids", state.last_token_ids);
  fields.read<2>("bias", state.bias);
  fields.read<2>("history", state.history);

  Samples samples;
  fields.read("token_ids", samples.token_ids);
  fields.read("logprobs", samples.logprobs);
  fields.read("ranks", samples.ranks);
  fields.read<2>("top_ids", samples.top_ids);
  fields.read<2>("top_logprobs", samples.top_logprobs);

  nb::gil_scoped_release released;
  sample(machine, view(logits), sampling, state, samples);
}

}  // namespace
}  // namespace ferrule

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // an engine may well be alive when the interpreter exits
  ferrule::bind_machine(m);
  ferrule::bind_weights(m);
  ferrule::bind_layout(m);
  ferrule::bind_program(m);
  m.def("sample", ferrule::sample_arrays, "machine"_a, ferrule::exact("logits"), "arrays"_a);
}
