-- Runs the call's steps. It refuses a replica whose lease has ended, until that joins again, and any call
-- that arrives late on one of the replica's earlier connections.
local first, known = cjson.decode(ARGV[4]), count(sessions, replica)
if known ~= session and not (first[1] == 'join' and known < session) then
  return redis.error_reply('LEASE it has no lease for this replica')
end

local results = {}
for place = 4, #ARGV do
  local result = run(place == 4 and first or cjson.decode(ARGV[place]))
  results[place - 3] = result == nil or result
end

-- By channel. A broadcast also reaches the replicas that an emptied Redis no longer knows.
local own = channels .. replica
local mail = { [own] = {} }
for _, sent in ipairs(events) do
  local pattern = channels .. sent[1]
  for _, channel in ipairs(sent[1] == '*' and redis.call('PUBSUB', 'CHANNELS', pattern) or { pattern }) do
    mail[channel] = mail[channel] or {}
    table.insert(mail[channel], { sent[2], sent[3] })
  end
end

-- The caller gets its events with its answer:
-- Valkey 9.1 garbles a long message that a script publishes to the connection that called it.
for channel, its_events in pairs(mail) do
  if channel ~= own then
    redis.call('PUBLISH', channel, cjson.encode(its_events))
  end
end
return cjson.encode({ mail[own], results })
