// Runs one native operation without Python, for a CPU that only an emulator offers.
//
//   driver                                                         lists the instruction sets
//   driver ISA matmul FORMAT OUT_FEATURES ROW_BYTES ROWS QUANTIZE   reads a weight, then its input
//   driver ISA embed FORMAT OUT_FEATURES ROW_BYTES                  reads a table
//   driver ISA attend FORMAT HEADS KV_HEADS HEAD_DIM TOKENS         reads one sequence's qkv
//   driver ISA adapt FORMAT OUT_FEATURES IN_FEATURES ROWS RANK      reads down, up and the input
//   driver ISA experts FORMAT EXPERTS HIDDEN_SIZE INNER_SIZE ROWS   reads the router, each expert's
//                                                                  up and down, and the input
//
// Arrays come from standard input, and the float32 result goes to standard output. A format's
// table, if it has one, comes before the weight.
#include <cstdio>
#include <numeric>

#include "isa.h"
#include "kernels/blocks.h"
#include "ops.h"

using namespace ferrule;

template <class T>
std::vector<T> read_array(Index size) {
  std::vector<T> values(size);
  require(std::fread(values.data(), sizeof(T), size, stdin) == size_t(size), "too little input");
  return values;
}

std::vector<int32_t> count_to(Index size) {
  std::vector<int32_t> values(size);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

int main(int argc, char** argv) {
  if (argc == 1) {
    for (const std::string& name : instruction_sets()) std::puts(name.c_str());
    return 0;
  }
  auto number = [&](int i) { return i < argc ? std::stol(argv[i]) : 0; };
  std::string operation = argv[2];
  Format format = Format(number(3));
  auto machine = std::make_shared<Machine>(argv[1], 2, number(7));
  Program program(machine, 1, 1);
  constexpr Index kInput = 0, kOutput = 1;
  auto run = [&](View<float> input, Index num_rows, Index width, Step step) {
    std::vector<float> output(num_rows * width);
    step.num_tokens = num_rows;
    program.run({input, {output.data(), num_rows, width}}, step, false);
    std::fwrite(output.data(), sizeof(float), output.size(), stdout);
  };

  if (operation == "attend") {
    Index num_heads = number(4), num_kv_heads = number(5), head_dim = number(6);
    Index num_tokens = number(7), num_blocks = ceil_div(num_tokens, kPageTokens);
    Index width = (num_heads + 2 * num_kv_heads) * head_dim;
    std::vector<float> qkv = read_array<float>(num_tokens * width);
    std::vector<float> pages(num_blocks * kPageTokens * 2 * num_kv_heads * head_dim);
    Cache cache = {pages.data(), format, num_blocks, kPageTokens, num_kv_heads, head_dim};
    std::vector<int32_t> numbers = count_to(num_tokens);
    int32_t starts[] = {0, int32_t(num_tokens)};
    Layout layout = {{numbers.data(), num_tokens},
                     {starts, 2},
                     {starts + 1, 1},
                     {numbers.data(), 1, num_tokens},
                     {numbers.data(), 1, num_blocks},
                     {&cache, 1},
                     nullptr};
    layout.survey();
    AttentionLayer layer = {};
    layer.num_heads = num_heads, layer.num_kv_heads = num_kv_heads, layer.head_dim = head_dim;
    layer.scale = 0.125f;
    program.add(attention_op(layer, kInput, kOutput));
    run({qkv.data(), num_tokens, width}, num_tokens, num_heads * head_dim, {0, {}, {}, &layout});
    return 0;
  }

  Index value_bytes = format == Format::float32 ? 4 : 2;
  if (operation == "adapt") {
    Index width = number(4), depth = number(5), num_rows = number(6), rank = number(7);
    std::vector<char> down = read_array<char>(rank * depth * value_bytes);
    std::vector<char> up = read_array<char>(width * rank * value_bytes);
    std::vector<float> input = read_array<float>(num_rows * depth);
    std::vector<int32_t> slots(num_rows);
    program.add(adapter_op(
        {{down.data(), format, rank, depth}, {up.data(), format, width, rank}, 1, {width}, nullptr},
        {kInput, kOutput, program.add_buffer(rank, false), false}));
    Step step = {};
    step.adapter_slots = {slots.data(), num_rows};
    run({input.data(), num_rows, depth}, num_rows, width, step);
    return 0;
  }

  if (operation == "experts") {
    Index num_experts = number(4), hidden = number(5), inner = number(6), num_rows = number(7);
    auto matrix = [&](Index height, Index width, bool is_gated) {
      std::vector<char> data = read_array<char>(height * width * value_bytes);
      return Matrix(*machine, data.data(), format, height, width * value_bytes, is_gated);
    };
    Index scores = program.add_buffer(num_experts, false);
    program.add(matmul_op({matrix(num_experts, hidden, false)}, {}, {}, Activation::none, kInput,
                           std::nullopt, scores));
    Mixture mixture = {{}, {}, Activation::silu, {2, Routing::softmax, 0, {}}};
    for (Index expert = 0; expert < num_experts; ++expert) {
      mixture.ups.push_back(matrix(2 * inner, hidden, true));
      mixture.downs.push_back(matrix(hidden, inner, false));
    }
    program.add(experts_op(mixture, {kInput, kOutput, scores, program.add_buffer(2 * inner, false),
                                     program.add_buffer(2 * hidden, false)}));
    std::vector<float> input = read_array<float>(num_rows * hidden);
    run({input.data(), num_rows, hidden}, num_rows, hidden, {});
    return 0;
  }

  Index out_features = number(4), row_bytes = number(5);
  bool has_table = has_blocks(format) && digits_for(coding_of(format).sums).table_bits;
  std::vector<int8_t> table = read_array<int8_t>(has_table ? sizeof Panels::table : 0);
  Matrix weight(*machine, read_array<char>(out_features * row_bytes).data(), format, out_features,
                row_bytes, false, false, table);
  Index in_features = weight.panels.in_features;
  if (operation == "embed") {
    std::vector<int32_t> token_ids = count_to(out_features);
    program.add(embed_op(weight, kOutput));
    run({}, out_features, in_features, {0, {token_ids.data(), out_features}, {}});
  } else {
    Index num_rows = number(6);
    std::vector<float> input = read_array<float>(num_rows * in_features);
    program.add(matmul_op({weight}, {}, {}, Activation::none, kInput, std::nullopt, kOutput));
    run({input.data(), num_rows, in_features}, num_rows, out_features, {});
  }
}
