// Runs programs on the stock runtime as Android and iOS builds configure it: with XNNPACK's weights cache on.
//
// usage: phone_runner file|mapping|buffer PROGRAM...
//
// All the programs are loaded first, so they share the cache. Each is then run and unloaded in turn, so the later ones
// outlive the packings of the earlier. One that is named several times in a row is loaded once, and run each time.
// A tensor travels as int64 values for its rank, its sizes and its byte count, and then its bytes: inputs on standard
// input, outputs on standard output.

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <list>
#include <string>

#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor_ptr.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/backend/options.h>
#include <executorch/runtime/platform/runtime.h>

using namespace executorch::extension;
using namespace executorch::runtime;

static void require(bool condition, const char *action) {
  if (!condition) {
    std::fprintf(stderr, "failed to %s\n", action);
    std::exit(1);
  }
}

static int64_t read_number() {
  int64_t number;
  require(std::fread(&number, sizeof number, 1, stdin) == 1, "read a size");
  return number;
}

static void write_number(int64_t number) { std::fwrite(&number, sizeof number, 1, stdout); }

static TensorPtr read_tensor(executorch::aten::ScalarType type) {
  std::vector<executorch::aten::SizesType> sizes(read_number());
  for (auto &size : sizes) size = read_number();
  std::vector<uint8_t> bytes(read_number());
  require(std::fread(bytes.data(), 1, bytes.size(), stdin) == bytes.size(), "read an input");
  return make_tensor_ptr(sizes, std::move(bytes), type);
}

static void write_tensor(const executorch::aten::Tensor &tensor) {
  write_number(tensor.dim());
  for (auto size : tensor.sizes()) write_number(size);
  write_number(tensor.nbytes());
  std::fwrite(tensor.const_data_ptr(), 1, tensor.nbytes(), stdout);
}

static void run(Module &module) {
  auto meta = module.method_meta("forward");
  std::vector<TensorPtr> tensors;
  std::vector<EValue> inputs;
  for (size_t index = 0; index < meta->num_inputs(); index++) {
    tensors.push_back(read_tensor(meta->input_tensor_meta(index)->scalar_type()));
    inputs.emplace_back(*tensors.back());
  }
  auto outputs = module.forward(inputs);
  require(outputs.ok(), "run");
  for (auto &output : *outputs) write_tensor(output.toTensor());
}

int main(int count, char **arguments) {
  runtime_init();
  BackendOptions<1> options;
  options.set_option("weight_cache_enabled", true);
  require(set_option("XnnpackBackend", options.view()) == Error::Ok, "turn the weights cache on");

  const std::string source = arguments[1];
  std::list<std::vector<char>> buffers;
  std::list<Module> modules;
  auto is_repeat = [&](int index) { return index < count && std::string(arguments[index]) == arguments[index - 1]; };
  for (int index = 2; index < count; index++) {
    if (is_repeat(index)) continue;
    if (source == "buffer") {
      std::ifstream file(arguments[index], std::ios::binary);
      auto &bytes = buffers.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
      modules.emplace_back(std::make_unique<BufferDataLoader>(bytes.data(), bytes.size()));
    } else {
      modules.emplace_back(arguments[index], source == "file" ? Module::LoadMode::File : Module::LoadMode::Mmap);
    }
    require(modules.back().load_forward() == Error::Ok, "load");
  }
  for (int index = 2; index < count; index++) {
    run(modules.front());
    if (!is_repeat(index + 1)) modules.pop_front();
  }
}
