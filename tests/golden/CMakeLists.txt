# Files as h5py writes them are tried in tests/python/test_file_forms.py.
seamcheck_test(golden LIBRARIES seamcheck::golden LABELS golden)
target_compile_definitions(test_golden PRIVATE TEST_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
