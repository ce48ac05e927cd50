# Laid over docker-compose.yml, this has west deal, and starts no outside dealer. docs/containers.md describes it.
x-west-deals: &west-deals
  environment: {MPC_DEALER: west}

services:
  north: *west-deals
  south: *west-deals
  west: *west-deals
  frontend: *west-deals
  dealer:
    profiles: [outside-dealer]
