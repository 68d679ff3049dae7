# Writes the revision of SOURCE to the C++ file OUTPUT, and leaves it alone if nothing changed.
cmake_minimum_required(VERSION 3.22)
execute_process(COMMAND git -C "${SOURCE}" describe --always --dirty --abbrev=12 --exclude=*
                OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT commit)
  set(commit unknown)
endif()
file(CONFIGURE OUTPUT "${OUTPUT}"
     CONTENT "namespace seamcheck::bench {\nconst char* commit() { return \"@commit@\"; }\n}\n")
