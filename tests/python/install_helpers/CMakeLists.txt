# A user's project in one language, C or CXX, which finds Hetra or fetches it from REPOSITORY.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES ${LANGUAGE})

if(REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(hetra GIT_REPOSITORY ${REPOSITORY} GIT_TAG main)
  FetchContent_MakeAvailable(hetra)
else()
  find_package(hetra ${WANTED_VERSION} REQUIRED)
endif()

set(source_C step.c)
set(source_CXX step.cpp)
add_executable(shared ${source_${LANGUAGE}})
add_executable(static ${source_${LANGUAGE}})
target_link_libraries(shared PRIVATE hetra::hetra)
target_link_libraries(static PRIVATE hetra::static)
