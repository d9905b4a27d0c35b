# make [BUILD=dir] [SANITIZE=0|1] [test]
SANITIZE ?= 0
BUILD ?= ../../target/cuda-host/$(if $(filter 1,$(SANITIZE)),sanitized,plain)

# The sanitizers instrument the kernels. The libraries only tell them about stacks and allocations.
CXX = g++
CXXFLAGS = -std=c++20 -O1 -march=x86-64-v3 -fPIC -fno-semantic-interposition -fno-strict-aliasing \
	-fcf-protection=none -Wall -Wextra -Werror -MMD -DCUDA_HOST_SANITIZE=$(SANITIZE)
LDFLAGS = $(if $(filter 1,$(SANITIZE)),-fsanitize=address) -pthread -Wl,-rpath,'$$ORIGIN'
# cudarc opens and closes a library to see whether it is there, so they stay loaded.
LINK_LIBRARY = $(CXX) $(LDFLAGS) -shared -Wl,-soname,$(@F),-z,defs,-z,nodelete,-Bsymbolic-functions -o $@ $^

objects = $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard $(1)/*.cpp))
LIBRARIES = $(BUILD)/libcuda.so $(BUILD)/libcublas.so $(BUILD)/libnvrtc.so $(BUILD)/libnccl.so
SHIM = $(addprefix $(BUILD)/,$(wildcard shim/*.h))

# Kernels that an older emulator compiled are stale, so their cache goes.
$(BUILD)/built: $(LIBRARIES) $(SHIM)
	rm -rf $(BUILD)/cache
	touch $@

test: $(BUILD)/built $(BUILD)/run-tests
	ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0 $(BUILD)/run-tests

$(BUILD)/libcuda.so: $(call objects,driver)
	$(LINK_LIBRARY)

$(BUILD)/libcublas.so: $(call objects,cublas) $(BUILD)/libcuda.so
	$(LINK_LIBRARY)

$(BUILD)/libnvrtc.so: $(call objects,nvrtc) $(BUILD)/libcuda.so
	$(LINK_LIBRARY)

$(BUILD)/libnccl.so: $(call objects,nccl) $(BUILD)/libcuda.so
	$(LINK_LIBRARY)

$(BUILD)/run-tests: $(call objects,test) $(LIBRARIES)
	$(CXX) $(LDFLAGS) -o $@ $^

$(addprefix $(BUILD)/,driver/scheduler.o driver/warp.o driver/region.o cublas/gemm.o): CXXFLAGS += -O3
$(call objects,test): CXXFLAGS += -O0

$(BUILD)/%.o: %.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -c -o $@ $<

$(BUILD)/shim/%.h: shim/%.h
	@mkdir -p $(@D)
	cp $< $@

.PHONY: test
-include $(wildcard $(BUILD)/*/*.d)
