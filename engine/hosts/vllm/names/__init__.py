"""Names what decides KV besides its tokens: the weights, adapters, media and tenant."""
