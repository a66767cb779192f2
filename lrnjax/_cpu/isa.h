// Choosing among a kernel's copies, one for each instruction set in this build.
#pragma once

#include <string_view>

#include "job.h"

namespace lrnjax {

enum Isa { kAvx512, kAvx2, kBaseline, kNoIsa };

// The set with this name, or the first for "best"; kNoIsa if the build or the processor lacks it.
Isa FindIsa(std::string_view name);

// The copies, in the order of Isa.
template <class Job>
struct Kernel {
  Plan<Job> (*copies[kNoIsa])(const Job&);
};

#ifdef LRNJAX_HAS_avx512
#define LRNJAX_AVX512(name) avx512::name
#else
#define LRNJAX_AVX512(name) nullptr
#endif
#ifdef LRNJAX_HAS_avx2
#define LRNJAX_AVX2(name) avx2::name
#else
#define LRNJAX_AVX2(name) nullptr
#endif
#ifdef LRNJAX_HAS_baseline
#define LRNJAX_BASELINE(name) baseline::name
#else
#define LRNJAX_BASELINE(name) nullptr
#endif
#define LRNJAX_KERNEL(name) {LRNJAX_AVX512(name), LRNJAX_AVX2(name), LRNJAX_BASELINE(name)}

}  // namespace lrnjax
