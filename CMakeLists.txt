cmake_minimum_required(VERSION 3.26)
project(xentcli LANGUAGES NONE)

# Without a compiler the package installs and runs on NumPy; with one, a build error stays an error.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: xent will run on its slower numpy backend")
  return()
endif()
enable_language(CXX)
find_package(Python COMPONENTS Interpreter Development.SABIModule)
if(NOT Python_FOUND)
  message(WARNING "No Python headers: xent will run on its slower numpy backend")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-exceptions -fno-strict-aliasing)

set(core xentcli/backends/cpu/core)
set(backends ${CMAKE_CURRENT_SOURCE_DIR}/xentcli/backends)

# The structs and lists that schema.py declares.
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
set(headers ${generated}/schema_lists.h ${generated}/schema_structs.h)
add_custom_command(
  OUTPUT ${headers}
  COMMAND Python::Interpreter -B ${backends}/cpu/core/write_headers.py ${generated}
  DEPENDS ${core}/write_headers.py ${backends}/schema.py ${backends}/generate.py)
add_custom_target(schema DEPENDS ${headers})
include_directories(${generated} ${backends})

python_add_library(_core MODULE USE_SABI 3.11 WITH_SOABI ${core}/module.cpp)
add_dependencies(_core schema)

function(add_object name source definitions options)
  add_library(${name} OBJECT ${core}/${source})
  add_dependencies(${name} schema)
  target_compile_definitions(${name} PRIVATE ${definitions})
  target_compile_options(${name} PRIVATE ${options})
  target_link_libraries(_core PRIVATE ${name})
endfunction()

function(add_kernels set)
  set(product XENT_PRODUCT=product_${set})
  add_object(${set} kernels.cpp
    "XENT_KERNELS=kernels_${set};XENT_FLOAT_ROWS=rows_${set}_float;XENT_DOUBLE_ROWS=rows_${set}_double;${product}" "${ARGN}")
  add_object(${set}_product product/product.cpp ${product} "${ARGN}")
  foreach(real float double)
    add_object(${set}_${real} rows/rows.cpp "XENT_REAL=${real};XENT_ROWS=rows_${set}_${real}" "${ARGN}")
  endforeach()
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_compile_definitions(_core PRIVATE XENT_X86)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

install(TARGETS _core DESTINATION xentcli/backends/cpu)
