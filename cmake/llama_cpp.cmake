# Builds the llama.cpp that the locked llama-cpp-python binds, and puts its libraries into the active
# Python environment, where llamakv/native/build.py finds them.
enable_language(C CXX)

file(READ ${PROJECT_SOURCE_DIR}/uv.lock lock)
if(NOT lock MATCHES "url = \"([^\"]*/llama_cpp_python-([0-9.]+)\\.tar\\.gz)\", hash = \"sha256:([0-9a-f]+)")
  message(FATAL_ERROR "uv.lock names no source of llama-cpp-python.")
endif()
set(version ${CMAKE_MATCH_2})

# Ninja would start a compiler on every core, and nvcc takes gigabytes each.
if(NOT LLAMAKV_JOBS)
  include(ProcessorCount)
  ProcessorCount(cores)
  cmake_host_system_information(RESULT mebibytes QUERY TOTAL_PHYSICAL_MEMORY)
  foreach(file /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes)
    if(EXISTS ${file})
      file(STRINGS ${file} limit REGEX "^[0-9]+$")
      if(limit)
        math(EXPR limit "${limit} / 1048576")
        if(limit LESS mebibytes)
          set(mebibytes ${limit})
        endif()
      endif()
    endif()
  endforeach()
  if(GGML_CUDA OR GGML_VULKAN)
    math(EXPR LLAMAKV_JOBS "${mebibytes} / 4096")
  else()
    math(EXPR LLAMAKV_JOBS "${mebibytes} / 2048")
  endif()
  if(cores GREATER 0 AND cores LESS LLAMAKV_JOBS)
    set(LLAMAKV_JOBS ${cores})
  elseif(LLAMAKV_JOBS LESS 1)
    set(LLAMAKV_JOBS 1)
  endif()
endif()
message(STATUS "Compiling ${LLAMAKV_JOBS} files at a time")
set_property(GLOBAL APPEND PROPERTY JOB_POOLS compilers=${LLAMAKV_JOBS})
set(CMAKE_JOB_POOL_COMPILE compilers)

include(FetchContent)
FetchContent_Declare(llama_cpp
  URL ${CMAKE_MATCH_1}
  URL_HASH SHA256=${CMAKE_MATCH_3}
  DOWNLOAD_EXTRACT_TIMESTAMP ON
  SOURCE_SUBDIR vendor/llama.cpp
)
set(recipe LlamakvRecipe)
if(LLAMA_BUILD_SERVER)  # As a peer to race, it is compiled as its makers would have it.
  set(recipe RepairAmx)
endif()
set(CMAKE_PROJECT_llama.cpp_INCLUDE ${CMAKE_CURRENT_LIST_DIR}/recipe/llamakv_recipe/${recipe}.cmake)
set(BUILD_SHARED_LIBS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(LLAMA_BUILD_MTMD ON CACHE BOOL "")
FetchContent_MakeAvailable(llama_cpp)

if(NOT LLAMAKV_BUILD_DIR)
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python3_EXECUTABLE} -c "import sys; print(sys.prefix, end='')"
    OUTPUT_VARIABLE prefix
    COMMAND_ERROR_IS_FATAL ANY
  )
  set(LLAMAKV_BUILD_DIR ${prefix}/share/llamakv/llama.cpp-${version})
endif()

add_custom_target(use ALL
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${LLAMAKV_BUILD_DIR}
  COMMAND ${CMAKE_COMMAND} -E copy_directory $<TARGET_FILE_DIR:llama> ${LLAMAKV_BUILD_DIR}
  COMMENT "llamakv now uses ${LLAMAKV_BUILD_DIR}. Delete that folder to go back."
  VERBATIM
)
add_dependencies(use llama mtmd)
if(LLAMA_BUILD_SERVER)
  add_dependencies(use llama-server)
endif()
