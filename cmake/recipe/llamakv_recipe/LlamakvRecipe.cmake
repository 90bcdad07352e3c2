# Compiles only what the bindings load, with a correct AMX path.
# Pass it as CMAKE_PROJECT_llama.cpp_INCLUDE.
include(${CMAKE_CURRENT_LIST_DIR}/RepairAmx.cmake)

# uv and pip hide a build's output, so the notice goes straight to the terminal, if there is one.
# The empty lines are for uv's spinner, which erases the last lines when it draws itself again.
if(SKBUILD AND CMAKE_HOST_UNIX)
  set(notice "Compiling llama.cpp for this CPU. This happens once, and takes about five minutes on two cores.")
  execute_process(COMMAND sh -c "printf '\\n%s\\n\\n\\n\\n' \"$0\" >/dev/tty" "${notice}" ERROR_QUIET)
endif()

# llama-cpp-python forces the cache entry on. A plain variable hides it.
set(LLAMA_BUILD_COMMON OFF)

# Most of a library only loads a model or describes a graph, which llama.cpp builds once for many
# steps. That gets -O1. A unity build takes no options for single files, so the files that match
# `busy`, which loop over tokens, cells or pixels, get theirs back.
function(llamakv_optimize_only target busy)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "^(${busy})\\.cpp$")
  list(TRANSFORM sources PREPEND ${folder}/)
  target_compile_options(${target} PRIVATE -O1)
  set_property(SOURCE ${sources} TARGET_DIRECTORY ${target} APPEND PROPERTY COMPILE_OPTIONS -O2)
  target_precompile_headers(${target} PRIVATE ${ARGN})
  # GCC 12 crashes on a header that was precompiled at another level.
  set_property(SOURCE ${sources} TARGET_DIRECTORY ${target} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
endfunction()

function(llamakv_compile_faster)
  if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC OR LLAMA_SANITIZE_ADDRESS)
    return()
  endif()
  set(headers algorithm cmath fstream functional map memory random regex set sstream unordered_map)
  list(TRANSFORM headers REPLACE ".+" "<\\0>")
  set(busy "llama-(batch|context|grammar|graph|hparams|kv-cache|memory-recurrent|sampler|vocab)")
  llamakv_optimize_only(llama "${busy}|unicode" ${headers})
  if(TARGET mtmd)
    llamakv_optimize_only(mtmd "mtmd-(audio|image)" ${headers})
  endif()
  # It holds only tables.
  get_target_property(folder llama SOURCE_DIR)
  set_source_files_properties(${folder}/unicode-data.cpp TARGET_DIRECTORY llama
    PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON
  )
endfunction()
# The bindings add mtmd after llama.cpp's own folder has ended.
cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL llamakv_compile_faster)
