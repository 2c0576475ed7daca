version: v2
modules:
  - path: protos
lint:
  use: [STANDARD]
  ignore_only:
    # Internal messages carry no version in their package, and name streams by their content.
    PACKAGE_VERSION_SUFFIX: [protos/roost/internal]
    RPC_REQUEST_STANDARD_NAME: [protos/roost/internal]
    RPC_RESPONSE_STANDARD_NAME: [protos/roost/internal]
    RPC_REQUEST_RESPONSE_UNIQUE: [protos/roost/internal]
  except:
    - SERVICE_SUFFIX
breaking:
  use: [FILE]
  # The other internal files describe messages in flight, which no release has to read again.
  ignore:
    - protos/roost/internal/calls.proto
    - protos/roost/internal/notices.proto
    - protos/roost/internal/ray
    - protos/roost/internal/raylet.proto
    - protos/roost/internal/reports.proto
