cmake_minimum_required(VERSION 3.18)
project(lrnjax_native LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")  # -O3 only makes the build slower

if(NOT XLA_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0] + '/include')"
    OUTPUT_VARIABLE XLA_INCLUDE_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

set(LRNJAX_ISAS all CACHE STRING "Instruction sets to build: all, or some of avx512;avx2;baseline")
set(isas ${LRNJAX_ISAS})
if(isas STREQUAL "all")
  include(CheckCXXSymbolExists)
  check_cxx_symbol_exists(__x86_64__ "" LRNJAX_X86)
  set(isas baseline)
  if(LRNJAX_X86)
    list(APPEND isas avx2 avx512)
  endif()
endif()
set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c -mprefer-vector-width=512)

# The files that talk to XLA end in ffi.cc. They and the slow path are compiled once. The rest are
# kernels, compiled for each instruction set.
file(GLOB entries CONFIGURE_DEPENDS *ffi.cc */ffi.cc redo/*.cc)
file(GLOB kernels CONFIGURE_DEPENDS */*.cc)
list(REMOVE_ITEM kernels ${entries})
include_directories("${CMAKE_CURRENT_SOURCE_DIR}")

# A plain shared library, loaded with ctypes: one build serves every Python version.
find_package(Threads REQUIRED)
add_library(lrnjax_native MODULE ${entries})
target_include_directories(lrnjax_native SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_link_libraries(lrnjax_native PRIVATE Threads::Threads)
target_compile_options(lrnjax_native PRIVATE $<$<CONFIG:Release>:-O1>)  # they run seldom
string(REPLACE ";" " " isa_names "${isas}")
target_compile_definitions(lrnjax_native PRIVATE LRNJAX_ISAS="${isa_names}")

foreach(isa ${isas})
  add_library(${isa} OBJECT ${kernels})
  target_compile_definitions(${isa} PRIVATE ISA=${isa})
  # Without -fno-tree-ter, GCC reorders a pack's interleaved instructions into one long chain.
  # Vectors are passed only within a file, so their ABI does not matter.
  target_compile_options(${isa} PRIVATE ${${isa}_flags} -fno-math-errno -ffp-contract=fast
                                        -Wno-psabi $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  target_compile_definitions(lrnjax_native PRIVATE LRNJAX_HAS_${isa})
  target_link_libraries(lrnjax_native PRIVATE ${isa})
endforeach()

install(TARGETS lrnjax_native LIBRARY DESTINATION lrnjax/_cpu)
