#include "isa.h"

#include "common.h"

#ifdef FERRULE_HAS_avx2
#include <cpuid.h>
#elif defined(FERRULE_HAS_neon_dot) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(FERRULE_HAS_neon_dot) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ferrule {

// clang-format off
namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512_vnni { extern const Kernels kernels; }
namespace avx512_bf16 { extern const Kernels kernels; }
namespace neon_dot { extern const Kernels kernels; }
// clang-format on

namespace {

struct Choice {
  const char* name;
  const Kernels* kernels;
};

#ifdef FERRULE_HAS_avx2
struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
  explicit Leaf(unsigned leaf, unsigned part = 0) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

std::vector<Choice> vector_choices() {
  if (!has_all(Leaf(1).c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};
  unsigned saved_registers, high;  // a register is usable only if the system saves it
  asm volatile("xgetbv" : "=a"(saved_registers), "=d"(high) : "c"(0));
  if (!has_all(saved_registers, 0x06) || !has_all(Leaf(7).b, bit_AVX2)) return {};

  std::vector<Choice> choices;
  if (has_all(saved_registers, 0xE6) &&
      has_all(Leaf(7).b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
    bool has_vnni = has_all(Leaf(7).c, bit_AVX512VNNI);
    if (has_vnni) choices.push_back({"avx512_vnni", &avx512_vnni::kernels});
    choices.push_back({"avx512", &avx512::kernels});
#ifdef FERRULE_HAS_avx512_bf16
    if (has_vnni && has_all(Leaf(7, 1).a, 1 << 5)) {
      // The bfloat16 dot product doubles the rate of AMD's cores, but not of Intel's.
      bool is_amd = Leaf(0).b == signature_AMD_ebx;
      choices.insert(is_amd ? choices.begin() : choices.end(),
                     {"avx512_bf16", &avx512_bf16::kernels});
    }
#endif
  }
  choices.push_back({"avx2", &avx2::kernels});
  return choices;
}
#elif defined(FERRULE_HAS_neon_dot)
bool has_dot_products() {
#if defined(__APPLE__)
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &value, &size, nullptr, 0) == 0 && value;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

std::vector<Choice> vector_choices() {
  if (!has_dot_products()) return {};
  return {{"neon_dot", &neon_dot::kernels}};
}
#else
std::vector<Choice> vector_choices() { return {}; }
#endif

std::vector<Choice> all_choices() {
  std::vector<Choice> choices = vector_choices();
  choices.push_back({"portable", &portable::kernels});
  return choices;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (Choice choice : all_choices()) names.push_back(choice.name);
  return names;
}

const Kernels& kernels_for(const std::string& isa) {
  for (Choice choice : all_choices()) {
    if (isa == choice.name) return *choice.kernels;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + isa);
}

}  // namespace ferrule
