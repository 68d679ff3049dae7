foreach(folder files transport backends faults judge report perf cli)
  add_subdirectory(${folder})
endforeach()
