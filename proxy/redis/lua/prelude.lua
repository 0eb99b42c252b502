-- These files are joined into one script. A call carries a replica's next steps, and is atomic as a whole.

-- The prefix of the replicas' channels, the calling replica's ID, and the number of its current connection.
local channels, replica, session = ARGV[1], ARGV[2], tonumber(ARGV[3])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- The operations that a replica can call, by name. One that grants anything answers false while the state
-- is being rebuilt.
local steps = {}
-- Functions that each free one kind of thing that a replica holds: admissions, holds or entries.
local releasers = {}
-- In order, each as { recipient, topic, event }. The recipient '*' is every replica.
local events = {}

-- The number is the version of what is stored and sent. Replicas of two versions do not work together.
local function key(...)
  return 'llmflow:4:' .. table.concat({ ... }, ':')
end

-- Keeps no zeros, so that an idle cluster leaves no counts behind.
local function add(hash, field, amount)
  if redis.call('HINCRBY', hash, field, amount) == 0 then
    redis.call('HDEL', hash, field)
  end
end

local function count(hash, field)
  return tonumber(redis.call('HGET', hash, field)) or 0
end

local function pop(hash, field)
  local stored = redis.call('HGET', hash, field)
  if stored then
    redis.call('HDEL', hash, field)
    return cjson.decode(stored)
  end
end

-- The milliseconds until the state counts as rebuilt, and grants resume.
local function opens_in()
  return math.max(0, (tonumber(redis.call('GET', key('opens_at'))) or 0) - now)
end

local function run(step)
  return steps[step[1]](unpack(step, 2))
end

local function send(recipient, topic, event)
  events[#events + 1] = { recipient, topic, event }
end

local function publish(topic, event)
  send('*', topic, event)
end

steps.publish = publish

-- Does nothing. Its answer tells a replica that all its earlier steps have run.
function steps.ping() end
