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

# These files only describe each architecture's graph, which llama.cpp builds once for many steps.
function(llamakv_optimize_graph_builders_less)
  if(CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" AND NOT MSVC AND NOT LLAMA_SANITIZE_ADDRESS)
    get_target_property(folder llama SOURCE_DIR)
    get_target_property(sources llama SOURCES)
    list(FILTER sources EXCLUDE REGEX "/models/")
    list(TRANSFORM sources PREPEND ${folder}/)
    # A unity build takes no options for single files, so the rest get theirs back.
    target_compile_options(llama PRIVATE -O1)
    set_property(SOURCE ${sources} TARGET_DIRECTORY llama APPEND PROPERTY COMPILE_OPTIONS -O2)
  endif()
endfunction()
cmake_language(DEFER CALL llamakv_optimize_graph_builders_less)
