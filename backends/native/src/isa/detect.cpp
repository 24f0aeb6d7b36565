#include "isa/detect.h"

#include <cstdint>
#include <stdexcept>

#include "micro/matrix_kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace quantkit {

// clang-format off
namespace portable { extern const Microkernels kMicrokernels; }
namespace avx2 { extern const Microkernels kMicrokernels; }
namespace avx_vnni { extern const Microkernels kMicrokernels; }
namespace avx512 { extern const Microkernels kMicrokernels; }
namespace avx512_vnni { extern const Microkernels kMicrokernels; }
namespace neon_dot { extern const Microkernels kMicrokernels; }
namespace amx { extern const MatrixKernels kMatrixKernels; extern const blocks::Kernels kBlockKernels; }
namespace neon_i8mm { extern const MatrixKernels kMatrixKernels; }
// clang-format on

namespace {

struct Isa {
  const char* name;
  Microkernels microkernels;
};

[[maybe_unused]] Microkernels with_matrix_unit(Microkernels micro, const MatrixKernels& matrix) {
  micro.matrix = &matrix;
  return micro;
}

// Linux's requests about the registers that a process must ask for, and the number of AMX's tiles among them.
[[maybe_unused]] constexpr int kListSupported = 0x1021, kRequestPermission = 0x1023, kTileData = 18;

[[maybe_unused]] bool has_amx() {
#if defined(QUANTKIT_EMULATED_AMX)
  return true;
#elif defined(__x86_64__) && defined(__linux__)
  constexpr unsigned kTileAndInt8 = 3u << 24;
  unsigned eax, ebx, ecx, edx;
  std::uint64_t supported = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kTileAndInt8) == kTileAndInt8 &&
         syscall(SYS_arch_prctl, kListSupported, &supported) == 0 && (supported >> kTileData & 1);
#else
  return false;
#endif
}

std::vector<Isa> detect() {
  std::vector<Isa> found{{"portable", portable::kMicrokernels}};
#if defined(__x86_64__)
  // These also ask whether the operating system saves the wide registers.
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("bmi2");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
#ifdef QUANTKIT_AVX_VNNI_AS_EVEX
  const bool avx_vnni = avx512_vnni;
#else
  unsigned eax, ebx, ecx, edx;
  const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
#endif
  if (avx2) found.push_back({"avx2", avx2::kMicrokernels});
  if (avx512) found.push_back({"avx512", avx512::kMicrokernels});
  if (avx2 && avx_vnni) found.push_back({"avx_vnni", avx_vnni::kMicrokernels});
  if (avx512_vnni) {
    found.push_back({"avx512_vnni", avx512_vnni::kMicrokernels});
    if (has_amx()) {
      found.push_back({"amx", with_matrix_unit(avx512_vnni::kMicrokernels, amx::kMatrixKernels)});
      found.back().microkernels.blocks = &amx::kBlockKernels;
    }
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    found.push_back({"neon_dot", neon_dot::kMicrokernels});
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) {
      found.push_back({"neon_i8mm", with_matrix_unit(neon_dot::kMicrokernels, neon_i8mm::kMatrixKernels)});
    }
  }
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back({"neon_dot", neon_dot::kMicrokernels});  // Every Arm Mac has it.
#endif
  return found;
}

const std::vector<Isa> kDetected = detect();

}  // namespace

bool request_tiles() {
#if defined(__x86_64__) && defined(__linux__) && !defined(QUANTKIT_EMULATED_AMX)
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : kDetected) names.push_back(isa.name);
  return names;
}

const Microkernels& microkernels_for(const std::string& name) {
  for (const Isa& isa : kDetected) {
    if (name != isa.name) continue;
    if (name == "amx" && !request_tiles()) break;
    return isa.microkernels;
  }
  throw std::invalid_argument("this CPU lacks " + name);
}

}  // namespace quantkit
