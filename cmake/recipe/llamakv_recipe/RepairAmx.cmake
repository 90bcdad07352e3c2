# Makes GCC compile llama.cpp's AMX path correctly, and changes nothing else.
# Pass it as CMAKE_PROJECT_llama.cpp_INCLUDE.
function(llamakv_repair_amx)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(ggml ${CMAKE_CURRENT_SOURCE_DIR}/ggml/src)
    set_property(SOURCE ${ggml}/ggml-cpu/amx/mmq.cpp DIRECTORY ${ggml} APPEND PROPERTY
      COMPILE_OPTIONS -include ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/tile_operands.h
    )
  endif()
endfunction()
cmake_language(DEFER CALL llamakv_repair_amx)
