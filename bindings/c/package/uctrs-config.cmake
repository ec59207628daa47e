# Defines uctrs::uctrs, the shared library, and uctrs::static.
get_filename_component(_uctrs_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET uctrs::uctrs)
  add_library(uctrs::uctrs SHARED IMPORTED)
  set_target_properties(uctrs::uctrs PROPERTIES
    IMPORTED_LOCATION "${_uctrs_prefix}/lib/libuctrs.so.0"
    IMPORTED_SONAME libuctrs.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_uctrs_prefix}/include")

  add_library(uctrs::static STATIC IMPORTED)
  set_target_properties(uctrs::static PROPERTIES
    IMPORTED_LOCATION "${_uctrs_prefix}/lib/libuctrs.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_uctrs_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;m;dl")
endif()

unset(_uctrs_prefix)
