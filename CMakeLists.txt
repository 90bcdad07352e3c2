# Builds llamakv's CPU kernels. They are optional: where they cannot be built, the package installs
# without them and runs on llama.cpp's own.
cmake_minimum_required(VERSION 3.21)
project(llamakv LANGUAGES NONE)

option(LLAMAKV_REQUIRE_KERNELS "Fail, instead of warning, if the kernels cannot be built" OFF)
option(LLAMAKV_TEST_DRIVER "Also build the program through which the tests run the kernels" OFF)
option(LLAMAKV_MODEL_TILES "Run amx on the tests' model of its instructions, slowly" OFF)
option(LLAMAKV_LLAMA_CPP "Build llama.cpp itself, and not the kernels" OFF)

if(LLAMAKV_LLAMA_CPP)
  include(cmake/llama_cpp.cmake)
  return()
endif()

macro(do_without_kernels reason)
  if(LLAMAKV_REQUIRE_KERNELS)
    message(FATAL_ERROR "Cannot build llamakv's kernels: ${reason}")
  endif()
  message(WARNING "Leaving out llamakv's kernels: ${reason}")
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  do_without_kernels("there is no working C++ compiler.")
endif()
enable_language(CXX)
if(NOT UNIX OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  do_without_kernels("they need GCC or Clang on a Unix.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(source ${PROJECT_SOURCE_DIR}/llamakv/native/kernels/src)

# Oldest first: of an inline function that several variants share, the linker keeps the first copy.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  set(isas avx2 avxvnni avx512bw avx512 amx)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(isas neon)
else()
  do_without_kernels("there are none for ${CMAKE_SYSTEM_PROCESSOR}.")
endif()
# The flags choose a variant's header, so they must override a -march=native of the user's.
set(avx2_flags -mavx2 -mfma -mf16c -mno-avx512f -mno-avx512vnni -U__AVXVNNI__)
set(avxvnni_flags -mavx2 -mfma -mf16c -mno-avx512f -mno-avx512vnni -mavxvnni)
set(zmm_flags -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(avx512bw_flags ${zmm_flags} -mno-avx512vnni)
set(avx512_flags ${zmm_flags} -mavx512vnni)
set(amx_flags ${avx512_flags})
set(neon_flags -march=armv8.2-a+dotprod)
# What is compiled for each. instruction_sets.cpp says where the rest comes from.
set(avx2_files matmul attention floats)
set(avxvnni_files matmul attention)
set(avx512bw_files matmul attention floats)
set(avx512_files matmul attention)
set(amx_files tiles)
set(neon_files matmul attention floats)

include(CheckCXXSourceCompiles)
foreach(isa IN LISTS isas)
  list(JOIN ${isa}_flags " " CMAKE_REQUIRED_FLAGS)
  set(program "#include \"${source}/simd/vector.h\"\nint main() {}")
  if(isa STREQUAL "amx")
    set(program "#include \"${source}/simd/amx.h\"\nint main() { llamakv::avx512::TileScope s; }")
  endif()
  check_cxx_source_compiles("${program}" compiles_${isa})
  if(compiles_${isa})
    add_compile_definitions(LLAMAKV_HAS_${isa})
  elseif(isa MATCHES "amx|avxvnni" AND NOT LLAMAKV_REQUIRE_KERNELS)
    message(WARNING "Leaving out the ${isa} kernels: the compiler is too old for them.")
    list(REMOVE_ITEM isas ${isa})
  else()
    do_without_kernels("the compiler is too old for ${isa}.")
  endif()
endforeach()

add_compile_options(-Wall -Wextra -ffp-contract=fast -fno-math-errno -fno-strict-aliasing)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 warns about its own AVX-512 headers.
  add_compile_options(-Wno-uninitialized -Wno-maybe-uninitialized)
  # Left alone, it computes all of a tile's products before it adds any, and runs out of registers.
  add_compile_options(-fno-tree-reassoc -fno-tree-ter)
endif()

if("avx2" IN_LIST isas)
  # Tuned for Zen 3, as by a user's -march=native, GCC reloads the weights and is up to 17% slower.
  add_compile_options(-mtune=generic)
endif()

if(LLAMAKV_MODEL_TILES)
  include_directories(${source} tests/native/kernels)
  add_compile_definitions(LLAMAKV_TILE_MODEL="tile_model.h" TILES=amx)
endif()

add_library(hook OBJECT
  ${source}/api.cpp
  ${source}/codebooks.cpp
  ${source}/hook.cpp
  ${source}/instruction_sets.cpp
  ${source}/memory.cpp
  ${source}/operations/activation.cpp
  ${source}/operations/attention.cpp
  ${source}/operations/attention_plan.cpp
  ${source}/operations/cache_rows.cpp
  ${source}/operations/convolution.cpp
  ${source}/operations/encoder_cells.cpp
  ${source}/operations/expert_results.cpp
  ${source}/operations/experts.cpp
  ${source}/operations/hadamard.cpp
  ${source}/operations/lookup.cpp
  ${source}/operations/matmul.cpp
  ${source}/operations/norm.cpp
  ${source}/operations/padded_heads.cpp
  ${source}/operations/recurrence.cpp
  ${source}/operations/rope.cpp
  ${source}/operations/rope_table.cpp
  ${source}/operations/router.cpp
  ${source}/operations/row_scale.cpp
  ${source}/operations/sort.cpp
  ${source}/operations/state_copy.cpp
  ${source}/operations/sum.cpp
  ${source}/operations/weights.cpp
  ${source}/placement.cpp
  ${source}/convoy.cpp
  ${source}/pruning.cpp
  ${source}/seating.cpp
  ${source}/takeovers.cpp
  ${source}/team.cpp
  ${source}/verify.cpp
)
# As one file they compile in a third of the time, since they share their headers.
set_target_properties(hook PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
foreach(isa IN LISTS isas)
  list(TRANSFORM ${isa}_files REPLACE ".+" "${source}/compute/\\0.cpp")
  add_library(${isa} OBJECT ${${isa}_files})
  target_compile_options(${isa} PRIVATE ${${isa}_flags})
endforeach()

add_library(llamakv_kernels SHARED llamakv/native/run_ahead.cpp llamakv/native/sampling.cpp)
target_link_libraries(llamakv_kernels PRIVATE hook ${isas})
set_target_properties(llamakv_kernels PROPERTIES SUFFIX .so)
install(TARGETS llamakv_kernels LIBRARY DESTINATION llamakv/native/kernels)

if(LLAMAKV_TEST_DRIVER)
  find_package(Threads REQUIRED)
  add_executable(driver tests/native/kernels/driver.cpp)
  target_include_directories(driver PRIVATE ${source})
  target_link_libraries(driver PRIVATE hook ${isas} Threads::Threads)
  if(CMAKE_EXE_LINKER_FLAGS MATCHES "-static")
    # conda-forge's libstdc++ refers to these weakly, which pulls nothing from a static library.
    foreach(name key_create create join once mutex_lock mutex_unlock cond_wait cond_broadcast)
      target_link_options(driver PRIVATE "LINKER:--undefined=pthread_${name}")
    endforeach()
  endif()
  # The tile kernels again, on a model of the instructions, over each width of vector.
  list(FILTER isas EXCLUDE REGEX "amx|avxvnni")
  foreach(isa IN LISTS isas)
    add_library(${isa}_model OBJECT ${source}/compute/tiles.cpp)
    target_include_directories(${isa}_model PRIVATE ${source} tests/native/kernels)
    target_compile_options(${isa}_model PRIVATE ${${isa}_flags} -O1)
    target_compile_definitions(${isa}_model PRIVATE
      LLAMAKV_TILE_MODEL="tile_model.h" TILES=${isa}_model
    )
    target_link_libraries(driver PRIVATE ${isa}_model)
  endforeach()
endif()
