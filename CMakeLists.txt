cmake_minimum_required(VERSION 3.24)
project(jaxattn LANGUAGES CXX)

option(JAXATTN_WERROR "Treat compiler warnings as errors" OFF)
option(JAXATTN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SHARED_MODULE_SUFFIX .so)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
include_directories(.)
include_directories(SYSTEM "${JAXLIB_DIR}/include")

add_compile_options(-Wall -Wextra $<$<BOOL:${JAXATTN_WERROR}>:-Werror>)
if(JAXATTN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(call OBJECT common_ffi/call.cc common_ffi/direct_call.cc common_ffi/xla_call.cc)

add_library(jaxattn_cpu MODULE cpu_ffi/handler.cc)
function(add_instruction_set table)
  add_library(${table} OBJECT cpu_ffi/kernels.cc)
  target_compile_definitions(${table} PRIVATE JAXATTN_KERNELS=${table})
  target_compile_options(${table} PRIVATE
    -ffp-contract=fast -fno-trapping-math -fno-math-errno ${ARGN})
  target_link_libraries(jaxattn_cpu PRIVATE ${table})
endfunction()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(kNeon)
else()
  add_instruction_set(kPortable)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_instruction_set(kAvx2 -mavx2 -mfma -mf16c)
  add_instruction_set(kAvx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()
find_package(Threads REQUIRED)
target_link_libraries(jaxattn_cpu PRIVATE call Threads::Threads)

add_library(launches OBJECT cuda_ffi/launcher/launches.cc)

add_library(jaxattn_cuda MODULE
  cuda_ffi/launcher/direct.cc cuda_ffi/launcher/handler.cc cuda_ffi/launcher/modules.cc)
target_link_libraries(jaxattn_cuda PRIVATE call launches ${CMAKE_DL_LIBS})

add_library(jaxattn_emulator MODULE
  cuda_ffi/emulator/fiber.cc cuda_ffi/emulator/handler.cc cuda_ffi/emulator/instructions.cc
  cuda_ffi/emulator/machine.cc cuda_ffi/emulator/tensor_core.cc
  cuda_ffi/emulator/wgmma_product.cc cuda_ffi/emulator/wgmma_queue.cc)
target_link_libraries(jaxattn_emulator PRIVATE call launches)

install(TARGETS jaxattn_cpu jaxattn_cuda jaxattn_emulator DESTINATION jaxattn/_lib)
# The CUDA kernels are compiled on first use, by NVRTC or (for the emulator) the host compiler.
install(DIRECTORY common_ffi cuda_ffi DESTINATION jaxattn/_lib/include
  FILES_MATCHING PATTERN *.cuh PATTERN *.h PATTERN launcher EXCLUDE PATTERN *call.h EXCLUDE)
