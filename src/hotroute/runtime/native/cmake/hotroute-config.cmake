# find_package(hotroute) gives the target hotroute::hotroute. `hotroute native --cmake` prints this folder.
if(NOT TARGET hotroute::hotroute)
  get_filename_component(_hotroute_folder "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
  add_library(hotroute::hotroute SHARED IMPORTED)
  set_target_properties(hotroute::hotroute PROPERTIES
    IMPORTED_LOCATION "${_hotroute_folder}/libhotroute.so"
    IMPORTED_SONAME libhotroute.so
    INTERFACE_INCLUDE_DIRECTORIES "${_hotroute_folder}/include")
  unset(_hotroute_folder)
endif()
