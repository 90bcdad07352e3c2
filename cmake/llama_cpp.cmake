# Builds the llama.cpp that the locked llama-cpp-python binds, and puts its libraries into the active
# Python environment, where llamakv/native/build.py finds them.
enable_language(C CXX)

file(READ ${PROJECT_SOURCE_DIR}/uv.lock lock)
if(NOT lock MATCHES "url = \"([^\"]*/llama_cpp_python-([0-9.]+)\\.tar\\.gz)\", hash = \"sha256:([0-9a-f]+)")
  message(FATAL_ERROR "uv.lock names no source of llama-cpp-python.")
endif()
set(version ${CMAKE_MATCH_2})

include(FetchContent)
FetchContent_Declare(llama_cpp
  URL ${CMAKE_MATCH_1}
  URL_HASH SHA256=${CMAKE_MATCH_3}
  DOWNLOAD_EXTRACT_TIMESTAMP ON
  SOURCE_SUBDIR vendor/llama.cpp
)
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
