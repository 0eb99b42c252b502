-- Runs the call's steps. It refuses a replica whose lease has ended, until that joins again, and any call
-- that arrives late on one of the replica's earlier connections.
local first, known = cjson.decode(ARGV[4]), count(sessions, replica)
if known ~= session and not (first[1] == 'join' and known < session) then
  return redis.error_reply('LEASE it has no lease for this replica')
end

local results = {}
for place = 4, #ARGV do
  local step = place == 4 and first or cjson.decode(ARGV[place])
  local result = steps[step[1]](unpack(step, 2))
  results[place - 3] = result == nil or result
end

-- The caller gets the events with its answer, which is why each replica has a channel of its own:
-- Valkey 9.1 garbles a long message that a script publishes to the connection that called it.
local encoded = cjson.encode(events)
if #events > 0 then
  for _, channel in ipairs(redis.call('PUBSUB', 'CHANNELS', channels .. '*')) do
    if channel ~= channels .. replica then
      redis.call('PUBLISH', channel, encoded)
    end
  end
end
return '[' .. encoded .. ',' .. cjson.encode(results) .. ']'
