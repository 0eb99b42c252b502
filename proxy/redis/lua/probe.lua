-- For `doctor`: runs each command that the gateway's script does, on keys of its own, and leaves none behind.
-- Answers 1 if a gateway with another secret key is using this database.
local channels, scratch, installation = ARGV[1], 'llmflow:' .. ARGV[2], ARGV[3]
local now = redis.call('TIME')[1]
local hash, counter, set = scratch .. ':hash', scratch .. ':counter', scratch .. ':set'

-- A write comes first, since Redis checks `maxmemory` only for a script that has not written yet.
redis.call('SET', counter, 0, 'EXAT', now + 60)
redis.call('INCRBY', counter, 1)
redis.call('EXISTS', counter)
redis.call('EXPIREAT', counter, 1)
redis.call('DEL', counter)
redis.call('INFO', 'server')

redis.call('HSET', hash, 'field', 0)
redis.call('PEXPIRE', hash, 60000)
redis.call('HINCRBY', hash, 'field', 1)
redis.call('HGET', hash, 'field')
redis.call('HMGET', hash, 'field')
redis.call('HKEYS', hash)
redis.call('HVALS', hash)
redis.call('HGETALL', hash)
redis.call('HDEL', hash, 'field')

redis.call('ZADD', set, 0, 'member')
redis.call('PEXPIRE', set, 60000)
redis.call('ZSCORE', set, 'member')
redis.call('ZRANGE', set, 0, -1)
redis.call('ZRANGEBYSCORE', set, 0, 0)
redis.call('ZREM', set, 'member')

redis.call('PUBSUB', 'CHANNELS', channels .. '*')
redis.call('PUBLISH', channels .. ARGV[2] .. ':unheard', '[]')

local owner = redis.call('GET', 'llmflow:4:installation')
local replicas = redis.call('ZCOUNT', 'llmflow:4:leases', now * 1000, '+inf')
return (owner and owner ~= installation and replicas > 0) and 1 or 0
