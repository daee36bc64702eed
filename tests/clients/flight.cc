// A server and a client of Arrow Flight's UCX transport. They move numbered rows, and check every one.
// usage: flight serve HOST PORT STOP-FILE | flight call HOST PORT CASE...
#include <arrow/array.h>
#include <arrow/flight/client.h>
#include <arrow/flight/server.h>
#include <arrow/flight/transport/ucx/ucx.h>
#include <arrow/record_batch.h>
#include <unistd.h>

#include <future>
#include <iostream>
#include <numeric>

using namespace arrow::flight;
using arrow::RecordBatch;
using arrow::Status;

namespace {

constexpr int kBatches = 4;

// Two columns, so that a batch has several buffers and goes as a scattered message.
std::shared_ptr<RecordBatch> Batch(int64_t rows, int index) {
    arrow::ArrayVector columns;
    for (int64_t column : {0, 1}) {
        std::vector<int64_t> numbers(rows);
        std::iota(numbers.begin(), numbers.end(), index * rows + column);
        columns.push_back(std::make_shared<arrow::Int64Array>(rows, arrow::Buffer::FromVector(std::move(numbers))));
    }
    auto schema = arrow::schema({arrow::field("a", arrow::int64()), arrow::field("b", arrow::int64())});
    return RecordBatch::Make(schema, rows, columns);
}

Status Expect(bool condition, const char *otherwise) { return condition ? Status::OK() : Status::Invalid(otherwise); }

Status ReadAndCheck(MetadataRecordBatchReader &reader, int64_t rows) {
    ARROW_ASSIGN_OR_RAISE(auto batches, reader.ToRecordBatches());
    ARROW_RETURN_NOT_OK(Expect(batches.size() == kBatches, "the number of batches is wrong"));
    for (int index = 0; index < kBatches; index++)
        ARROW_RETURN_NOT_OK(Expect(batches[index]->Equals(*Batch(rows, index)), "a batch came changed"));
    return Status::OK();
}

// A ticket or a descriptor is the number of rows in each batch.
class Server : public FlightServerBase {
    Status DoGet(const ServerCallContext &, const Ticket &ticket, std::unique_ptr<FlightDataStream> *stream) override {
        int64_t rows = std::stol(ticket.ticket);
        if (rows < 0) return Status::KeyError("no such rows");
        arrow::RecordBatchVector batches;
        for (int index = 0; index < kBatches; index++) batches.push_back(Batch(rows, index));
        ARROW_ASSIGN_OR_RAISE(auto reader, arrow::RecordBatchReader::Make(batches));
        *stream = std::make_unique<RecordBatchStream>(reader);
        return Status::OK();
    }

    Status DoPut(const ServerCallContext &, std::unique_ptr<FlightMessageReader> reader,
                 std::unique_ptr<FlightMetadataWriter>) override {
        return ReadAndCheck(*reader, std::stol(reader->descriptor().cmd));
    }
};

Status Get(FlightClient &client, int64_t rows) {
    ARROW_ASSIGN_OR_RAISE(auto reader, client.DoGet(Ticket{std::to_string(rows)}));
    return ReadAndCheck(*reader, rows);
}

// Closing the stream brings the server's verdict.
Status PutAs(FlightClient &client, int64_t rows, int64_t claimed_rows) {
    auto descriptor = FlightDescriptor::Command(std::to_string(claimed_rows));
    ARROW_ASSIGN_OR_RAISE(auto put, client.DoPut(descriptor, Batch(0, 0)->schema()));
    for (int index = 0; index < kBatches; index++)
        ARROW_RETURN_NOT_OK(put.writer->WriteRecordBatch(*Batch(rows, index)));
    return put.writer->Close();
}

Status Put(FlightClient &client, int64_t rows) { return PutAs(client, rows, rows); }

Status Call(const Location &location, const std::string &name) {
    ARROW_ASSIGN_OR_RAISE(auto client, FlightClient::Connect(location));
    if (name == "get" || name == "put") {
        for (int64_t rows : {1, 300, 20000}) ARROW_RETURN_NOT_OK((name == "get" ? Get : Put)(*client, rows));
    } else if (name == "bulk") {
        ARROW_RETURN_NOT_OK(Get(*client, 1 << 18));
        ARROW_RETURN_NOT_OK(Put(*client, 1 << 18));
    } else if (name == "server_error") {
        ARROW_RETURN_NOT_OK(Expect(Get(*client, -1).IsKeyError(), "the server's error did not come through"));
        ARROW_RETURN_NOT_OK(Expect(PutAs(*client, 10, 11).IsInvalid(), "the server took the wrong rows"));
        ARROW_RETURN_NOT_OK(Get(*client, 10));
    } else if (name == "many_clients") {
        std::future<Status> others[3];
        for (auto &other : others) other = std::async(std::launch::async, Call, location, "get");
        for (auto &other : others) ARROW_RETURN_NOT_OK(other.get());
    } else {
        return Status::Invalid("there is no case called ", name);
    }
    return client->Close();
}

Status Serve(const Location &location, const char *stop_file) {
    Server server;
    ARROW_RETURN_NOT_OK(server.Init(FlightServerOptions(location)));
    while (access(stop_file, F_OK) != 0) usleep(20000);
    return server.Shutdown();
}

Status Run(int argc, char **argv) {
    ARROW_RETURN_NOT_OK(Expect(argc > 4, "too few arguments"));
    transport::ucx::InitializeFlightUcx();
    ARROW_ASSIGN_OR_RAISE(auto location, Location::ForScheme("ucx", argv[2], std::stoi(argv[3])));
    if (argv[1] == std::string("serve")) return Serve(location, argv[4]);
    for (char **name = argv + 4; *name; name++) {
        ARROW_RETURN_NOT_OK(Call(location, *name));
        std::cout << "ok " << *name << std::endl;
    }
    return Status::OK();
}

}  // namespace

int main(int argc, char **argv) {
    Status status = Run(argc, argv);
    if (!status.ok()) std::cout << "error: " << status << std::endl;
    return !status.ok();
}
