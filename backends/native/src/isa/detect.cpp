#include "isa/detect.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace quantkit {

// clang-format off
namespace portable { extern const Microkernels kMicrokernels; }
namespace avx2 { extern const Microkernels kMicrokernels; }
namespace avx_vnni { extern const Microkernels kMicrokernels; }
namespace avx512_vnni { extern const Microkernels kMicrokernels; }
namespace neon_dot { extern const Microkernels kMicrokernels; }
// clang-format on

namespace {

struct Isa {
  const char* name;
  const Microkernels* microkernels;
};

std::vector<Isa> detect() {
  std::vector<Isa> found{{"portable", &portable::kMicrokernels}};
#if defined(__x86_64__)
  // These also ask whether the operating system saves the wide registers.
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512_vnni = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                           __builtin_cpu_supports("bmi2");
#ifdef QUANTKIT_AVX_VNNI_AS_EVEX
  const bool avx_vnni = avx512_vnni;
#else
  unsigned eax, ebx, ecx, edx;
  const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
#endif
  if (avx2) found.push_back({"avx2", &avx2::kMicrokernels});
  if (avx2 && avx_vnni) found.push_back({"avx_vnni", &avx_vnni::kMicrokernels});
  if (avx2 && avx512_vnni) found.push_back({"avx512_vnni", &avx512_vnni::kMicrokernels});
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back({"neon_dot", &neon_dot::kMicrokernels});
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back({"neon_dot", &neon_dot::kMicrokernels});  // Every Arm Mac has it.
#endif
  return found;
}

const std::vector<Isa> kDetected = detect();

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : kDetected) names.push_back(isa.name);
  return names;
}

const Microkernels& microkernels_for(const std::string& name) {
  for (const Isa& isa : kDetected) {
    if (name == isa.name) return *isa.microkernels;
  }
  throw std::invalid_argument("this CPU lacks " + name);
}

}  // namespace quantkit
